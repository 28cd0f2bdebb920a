// Peers that die, or are paused.
#include <csignal>
#include <filesystem>
#include <list>
#include <random>
#include <thread>

#include "base/failure.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

TEST_CASE_FIXTURE(Parent, "a peer that is killed or ends fails its halves alone") {
  const auto bystander = start("c");
  const Data data = noise(8 * mib, 1);
  const pl::Buffer x = upload(device, data);
  const pl::Buffer y = device.allocate(x.size());
  for (const auto& [number, copying] :
       {std::pair{SIGKILL, false}, {SIGKILL, true}, {0, false}, {0, true}}) {
    const auto child = start("b");
    const pl::Transfer unpaired = device.receive(7, device.allocate(4), {.peer = "b"});
    std::vector<pl::Transfer> all;
    if (copying) order("b", x.size(), 50);
    for (int i = 0; copying && i < 50; ++i) {
      all.push_back(device.send(1, x, {.peer = "b"}));
      all.push_back(device.receive(2, y, {.peer = "b"}));
    }
    if (copying) all[1].get();
    number != 0 ? child->signal(number) : void(rt.send_message(1, {}, {.peer = "b"}));
    CHECK(echoes("c", data));
    REQUIRE(unpaired.wait_for(test_timeout));
    CHECK_FAILS(unpaired.get(), peer_lost, "'b'");
    for (const pl::Transfer& each : all) CHECK(each.wait_for(test_timeout));
    if (number == 0) CHECK(child->wait() == 0);
  }
  CHECK_FAILS(device.send(1, x, {.peer = "b"}).get(), peer_lost, "'b'");
  CHECK(rt.pending().empty());
  rt.remove_peer("c");
  CHECK(
      eventually([&] { return rt.stats().ipc_mappings + count_shared("peerlane-channel") == 0; }));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(200ms);
  CHECK(std::clock() - before < CLOCKS_PER_SEC / 10);  // No thread is left spinning.
}

TEST_CASE("a paused peer is silent and not lost, and its transfers go on when it does") {
  const Setting quiet("PEERLANE_LOG", "off");
  const Parent parent{.rt = pl::Runtime(Parent::options(300ms))};
  const auto child = parent.start("b");
  // Enough to fill the sockets' windows, after which the kernel only probes.
  const std::uint64_t size = static_cast<std::uint64_t>(scaled(20)) * mib;
  constexpr unsigned steps = 3;
  parent.order("b", size, steps);
  std::vector<pl::Buffer> echoed;
  for (unsigned step = 0; step < steps; ++step) {
    parent.device.send(1, upload(parent.device, noise(size, step)), {.peer = "b"});
    parent.device.receive(2, echoed.emplace_back(parent.device.allocate(size)), {.peer = "b"});
    if (step == 0) child->signal(SIGSTOP);
  }
  for (int i = 0; i < 16; ++i) parent.rt.send_message(9, noise(mib, 1), {.peer = "b"});
  REQUIRE(becomes(parent.rt, "b", pl::PeerState::silent));
  std::this_thread::sleep_for(2s);
  CHECK(peer_of(parent.rt, "b").state == pl::PeerState::silent);
  CHECK(parent.rt.pending().back().waits_for.find("silent") != std::string::npos);
  child->signal(SIGCONT);
  for (unsigned step = 0; step < steps; ++step) CHECK(holds(echoed[step], noise(size, step)));
  CHECK(peer_of(parent.rt, "b").state == pl::PeerState::connected);
  CHECK(parent.rt.stats().failed == 0);
}

TEST_CASE("closing gives a paired transfer with a stopped peer no more than peer_timeout") {
  Parent parent{.rt = pl::Runtime(Parent::options(1s))};
  const auto child = parent.start("b");
  parent.order("b", 4, 1);
  child->signal(SIGSTOP);
  const pl::Transfer sent = parent.device.send(7, parent.device.allocate(4), {.peer = "b"});
  parent.rt.close();
  CHECK_FAILS(sent.get(), shutting_down);
}

TEST_CASE("a process may exit in the middle of a TLS transfer") {
  if (rig().devices[1] != "host" || usual_route() != pl::Route::ipc)
    return skip("one rig is enough");
  for (int round = 0; round < scaled(10); ++round)
    CHECK(Child({"exit", "b", std::to_string(round)}).wait() == 0);
}

TEST_CASE_FIXTURE(Parent, "a timeout and a close do not wait for a stopped peer") {
  const auto child = start("b");
  const pl::Buffer x = device.allocate(64 * mib);
  order("b", x.size(), 1);
  child->signal(SIGSTOP);
  const pl::Transfer sent = device.send(1, x, {.peer = "b", .timeout = 200ms});
  CHECK_FAILS(sent.get(), timeout);
  const pl::Transfer got = device.receive(2, x, {.peer = "b"});
  rt.close();
  CHECK_FAILS(got.get(), shutting_down);
}

TEST_CASE_FIXTURE(Parent,
                  "small sends resume after a restart, and descriptors and threads stay flat") {
  const bool is_quick = usual_route() == pl::Route::ipc && !is_simulated();
  const auto many = static_cast<std::uint64_t>(scaled(is_quick ? 34000 : 2000));
  const pl::Buffer x = upload(device, noise(64, 1));
  const pl::Buffer y = device.allocate(64);
  std::vector<std::pair<std::size_t, std::size_t>> held;
  for (int life = 0; life < 5; ++life) {
    const std::uint64_t count = life < 3 ? many : 10;
    const auto child = start("b");
    order("b", 64, count);
    for (std::uint64_t i = 0; i < count; ++i) {
      device.send(1, x, {.peer = "b"});
      device.receive(2, y, {.peer = "b"});
    }
    CHECK(holds(y, noise(64, 1)));
    const pl::Transfer cut = device.send(1, x, {.peer = "b"});
    child->signal(SIGKILL);
    CHECK_FAILS(cut.get(), peer_lost);
    held.emplace_back(count_own("fd"), count_own("task"));
  }
  // The first push pins a board, which has two descriptors and then serves each later life.
  CHECK(eventually([&] {
    return count_own("fd") <= held[0].first + 2 && count_own("task") <= held[1].second + 1;
  }));
}

TEST_CASE("of 16 processes all to all, one is killed at a random moment, and the others go on") {
  if (rig().devices[1] != "host") return skip("one rig is enough");
  const pl::ScratchDirectory scratch;
  std::random_device random;
  const unsigned count = scaled(10) == 10 ? 16 : 4;
  const unsigned victim = random() % count;
  const auto delay = random() % 200 * 1ms;
  CAPTURE(victim);
  std::list<Child> ranks;
  for (unsigned rank = 0; rank < count; ++rank)
    ranks.emplace_back(std::vector<std::string>{"rank", std::to_string(rank), scratch.path(""),
                                                std::to_string(count), std::to_string(victim)});
  REQUIRE(eventually([&] { return std::filesystem::exists(scratch.path("running")); }));
  std::this_thread::sleep_for(delay);
  std::next(ranks.begin(), victim)->signal(SIGKILL);
  for (unsigned rank = 0; Child & child : ranks) CHECK(child.wait() == (rank++ == victim ? -1 : 0));
}

}  // namespace
