// Two runtimes whose devices cannot reach each other's memory.
#include <random>

#include "base/failure.hpp"
#include "base/files.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/rig.hpp"

namespace test::shared_pinned {
namespace {

struct Apart {
  using Names = std::vector<std::string>;

  explicit Apart(const char* sender = "cuda:0", const char* receiver = "cuda:1",
                 const pl::Limits& limits = {.staging_bytes = 256 * kib})
      : Apart(Names{sender}, Names{receiver}, limits) {}
  Apart(const Names& senders, const Names& receivers, const pl::Limits& limits)
      : one({.devices = senders,
             .limits = limits,
             .name = "a",
             .listen = "unix:" + scratch.path("a")}),
        two({.devices = receivers, .limits = limits, .name = "b"}) {
    connect();
  }

  void connect() const {
    two.add_peer("a", one.address());
    two.send_message(0, {}, {.peer = "a"}).get();
  }

  /// Checks the bytes, and returns the route and its reason.
  [[nodiscard]] std::string carry(const pl::Buffer& x, const pl::Buffer& y, pl::Side early) const {
    const Data data = noise(x.size(), ++seed);
    a.write(x, data).get();
    pl::Transfer got;
    if (early == pl::Side::receive) got = b.receive(1, y, {.peer = "a", .timeout = test_timeout});
    two.send_message(0, {}, {.peer = "a"}).get();
    const pl::Transfer sent = a.send(1, x, {.peer = "b", .timeout = test_timeout});
    one.send_message(0, {}, {.peer = "b"}).get();
    if (early == pl::Side::send) got = b.receive(1, y, {.peer = "a", .timeout = test_timeout});
    const pl::Report report = got.get();
    CHECK(holds(y, data));
    CHECK(sent.get().reason == report.reason);
    return std::string(to_string(report.route)) + ": " + report.reason;
  }

  [[nodiscard]] std::string carry(std::uint64_t size, pl::Side early) const {
    return carry(a.allocate(size), b.allocate(size), early);
  }

  const Setting quiet{"PEERLANE_LOG", "off"};
  pl::ScratchDirectory scratch;
  pl::Runtime one;
  pl::Runtime two;
  pl::Device a = one.device(0);
  pl::Device b = two.device(0);
  mutable std::uint64_t seed = 0;
};

const sim::Config no_peer_access{.without_peer_access = {{0, 1}, {1, 0}}};
constexpr std::array sides{pl::Side::send, pl::Side::receive};

bool is_shared(const std::string& outcome) {
  return outcome.starts_with("ipc: through shared pinned memory");
}

TEST_SUITE("driver") {
  TEST_CASE("without peer access, any view of any size goes through shared pinned memory") {
    for (const auto& [sender, receiver, copy_sms] : {std::tuple("cuda:0", "cuda:1", 8U),
                                                     {"cuda:0", "cuda:1", 0U},
                                                     {"cuda:0", "host", 8U},
                                                     {"host", "cuda:0", 8U}}) {
      simulate(no_peer_access);
      pl::Limits limits{.staging_bytes = 256 * kib};
      limits.copy_sms = copy_sms;
      const Apart peers(sender, receiver, limits);
      const std::string pair = fmt::format("{} to {}, copy_sms {}", sender, receiver, copy_sms);
      for (const pl::Side early : sides) {
        INFO(pair, ", early send ", early == pl::Side::send);
        for (const std::uint64_t size :
             {std::uint64_t{0}, std::uint64_t{1}, 300 * kib + 1, 2 * mib + 3}) {
          CAPTURE(size);
          CHECK(is_shared(peers.carry(size, early)));
        }
        const pl::Buffer x = peers.a.allocate(64 * kib);
        const pl::Buffer y = peers.b.allocate(64 * kib);
        CHECK(is_shared(
            peers.carry(x.strided({100}, {256}, 48, 1), y.blocks(1600, {7, 2, 9}), early)));
        CHECK(is_shared(peers.carry(peers.a.allocate(5000, {.pinned = true}),
                                    peers.b.allocate(5000, {.pinned = true}), early)));
      }
    }
  }

  TEST_CASE("the early side may guess wrongly which of its peer's devices will be its partner") {
    simulate({.gpus = 3, .without_peer_access = {{0, 2}, {2, 0}, {1, 0}}});
    Apart peers({"cuda:0", "cuda:1", "host"}, {"cuda:0", "cuda:1", "cuda:2", "host"},
                {.staging_bytes = 64 * kib});
    constexpr std::array sizes{std::uint64_t{1}, 70 * kib + 1, 600 * kib + 3};
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same in each run.
    for (int round = 0; round < 200; ++round) {
      CAPTURE(round);
      peers.a = peers.one.device(random() % 3);
      peers.b = peers.two.device(random() % 4);
      const std::uint64_t size = sizes[random() % 3];
      const pl::Buffer x = peers.a.allocate(size, {.pinned = random() % 4 == 0});
      const pl::Buffer y = peers.b.allocate(size, {.pinned = random() % 4 == 0});
      const std::string outcome = peers.carry(x, y, sides[random() % 2]);
      CAPTURE(outcome);
      CHECK(outcome.starts_with("ipc: "));
    }
  }

  TEST_CASE("without peer access, gets and puts go through shared pinned memory") {
    simulate(no_peer_access);
    for (const char* owner : {"cuda:0", "host"}) {
      const Apart peers(owner);
      const pl::Buffer x = upload(peers.a, noise(mib, 1));
      const pl::Exposure exposure = peers.one.expose("x", x, {.writable = true});
      const pl::Remote remote = peers.two.remote("a", "x").get();
      const pl::Buffer y = peers.b.allocate(mib);
      CHECK(peers.b.get(remote, y).get().route == pl::Route::ipc);
      CHECK(holds(y, noise(mib, 1)));
      CHECK(peers.b.put(upload(peers.b, noise(mib, 2)), remote).get().route == pl::Route::ipc);
      CHECK(holds(x, noise(mib, 2)));
    }
  }

  TEST_CASE("whichever pinning the driver refuses, the bytes arrive") {
    for (std::uint64_t skip = 0;; ++skip) {
      CAPTURE(skip);
      simulate(no_peer_access);
      const Apart peers;
      sim::fail_calls("cuMemHostRegister", skip, 999);
      for (const std::uint64_t size : {kib, kib, 2 * mib + 3}) {
        for (const pl::Side early : sides) CHECK_FALSE(peers.carry(size, early).empty());
      }
      if (sim::failed_call().empty()) break;
    }
  }

  TEST_CASE("what ended connections leave pinned is bounded, and trim gives it back") {
    simulate(no_peer_access);
    const Apart peers("cuda:0", "cuda:1", {.staging_bytes = 256 * mib});
    const auto reconnect = [&] {
      peers.two.remove_peer("a");
      REQUIRE(eventually([&] { return peers.one.peers().at(0).state == pl::PeerState::lost; }));
      peers.connect();
    };
    // Each takes a relay of 256 MiB. The end of the last may not have been counted yet.
    int connections = 1;
    for (; is_shared(peers.carry(1, pl::Side::send)) && connections < 20; ++connections)
      reconnect();
    CHECK((connections > 4 && connections < 20));
    peers.a.trim();
    peers.b.trim();
    CHECK(sim::call_count("cuMemHostUnregister") >= 8);
    reconnect();
    CHECK(is_shared(peers.carry(1, pl::Side::send)));
  }
}

}  // namespace
}  // namespace test::shared_pinned
