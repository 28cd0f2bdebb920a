// Links that fail between two runtimes that live on, and peers that restart.
#include <random>

#include "base/failure.hpp"
#include "tests/peers/proxy.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;
using pl::PeerState;

/// "a" calls "b" through a proxy.
struct BehindProxy {
  explicit BehindProxy(pl::Timeout peer_timeout = test_timeout, pl::Limits limits = usual_limits())
      : one(options("a", 0, peer_timeout, limits)), two(options("b", 1, peer_timeout, limits)) {
    one.add_peer("b", proxy.address());
    two.add_peer("a");
    REQUIRE(arrives(one, "a", two, "b", 100));
  }

  static pl::RuntimeOptions options(const char* name, std::size_t device, pl::Timeout peer_timeout,
                                    const pl::Limits& limits) {
    pl::RuntimeOptions made = peer_options(name, device);
    made.peer_timeout = peer_timeout;
    made.limits = limits;
    return made;
  }

  [[nodiscard]] bool both_become(PeerState state) const {
    return becomes(one, "b", state) && becomes(two, "a", state);
  }
  [[nodiscard]] pl::Transfer send(unsigned step) const {
    return a.send(1, upload(a, std::vector{step}), to_b);
  }
  /// The step that the next receive gets, or nothing if it fails.
  [[nodiscard]] std::optional<unsigned> receive() const {
    const pl::Buffer y = b.allocate(4);
    if (pl::attempt([&] { b.receive(1, y, from_a).get(); })) return {};
    return download<unsigned>(y)[0];
  }

  const Setting quiet{"PEERLANE_LOG", "off"};
  pl::Runtime one;
  pl::Runtime two;
  Proxy proxy{two.address()};
  pl::Device a = one.device(0);
  pl::Device b = two.device(0);
};

const pl::Limits over_sockets{.ipc_mappings = 0};

TEST_CASE_FIXTURE(BehindProxy, "sends that a cut link has failed keep their turns") {
  const std::uint64_t incarnation = peer_of(two, "a").incarnation;
  const pl::Transfer first = send(0);
  one.send_message(0, {}, {.peer = "b"}).get();
  proxy.swallow();
  const pl::Transfer second = send(1);  // Over sockets, the receiver never hears of this one.
  proxy.cut(true);
  CHECK_FAILS(first.get(), peer_lost);
  CHECK_FAILS(second.get(), peer_lost);
  REQUIRE(both_become(PeerState::lost));
  CHECK(send(2).cancel());
  const pl::Transfer fourth = send(3);
  proxy.cut();
  for (int i = 0; i < 3; ++i) CHECK_FALSE(receive());
  CHECK(receive() == 3U);
  CHECK(fourth.get().incarnation == peer_of(one, "b").incarnation);
  CHECK(peer_of(two, "a").incarnation == incarnation);
  CHECK(eventually([&] { return one.stats().failed_turns + two.stats().failed_turns == 0; }));
}

TEST_CASE_FIXTURE(BehindProxy, "receives that a cut link has failed keep their turns") {
  const pl::Buffer y = b.allocate(4);
  const pl::Transfer first = b.receive(1, b.allocate(4), from_a);
  proxy.cut(true);
  CHECK_FAILS(first.get(), peer_lost);
  REQUIRE(both_become(PeerState::lost));
  CHECK(b.receive(1, b.allocate(4), from_a).cancel());
  b.receive(1, y, from_a);
  proxy.cut();
  CHECK_FAILS(send(0).get(), peer_lost, "kept its turn");
  CHECK_FAILS(send(1).get(), cancelled, "kept its turn");
  send(2).get();
  CHECK(download<unsigned>(y)[0] == 2);
}

TEST_CASE("an id that is forgotten while the link is down starts afresh") {
  for (const std::string_view who : {"both", "sender", "receiver"}) {
    CAPTURE(who);
    BehindProxy peers(test_timeout, over_sockets);
    const pl::Transfer heard_of = peers.send(0);
    peers.one.send_message(0, {}, {.peer = "b"}).get();
    peers.proxy.swallow();
    const pl::Transfer unheard_of = peers.send(1);
    peers.proxy.cut(true);
    REQUIRE(peers.both_become(PeerState::lost));
    if (who != "receiver") peers.one.forget(1, "b");
    if (who != "sender") peers.two.forget(1, "a");
    // The first new pair fails on the receiver's side, and the second must not take its place.
    CHECK(peers.b.receive(1, peers.b.allocate(4), from_a).cancel());
    const pl::Buffer y = peers.b.allocate(4);
    peers.b.receive(1, y, from_a);
    const pl::Transfer first = peers.send(2);
    const pl::Transfer second = peers.send(3);
    peers.proxy.cut();
    CHECK_FAILS(first.get(), cancelled);
    CHECK(download<unsigned>(y)[0] == 3);
  }
}

TEST_CASE_FIXTURE(BehindProxy, "however often the link is cut, each receive gets its own step") {
  std::mt19937 random(7);
  const auto steps = static_cast<unsigned>(scaled(600));
  std::vector<pl::Future<pl::Bytes>> transfers;
  std::vector<pl::Future<pl::Bytes>> messages;
  for (unsigned sent = 0; sent < steps || transfers.size() < steps;) {
    if (random() % 80 == 0) proxy.swallow();
    if (random() % 40 == 0) proxy.cut();
    if (random() % 8 == 0) std::this_thread::sleep_for(2ms);
    if (random() % 2 == 0 && sent < steps) {
      one.send_message(1, std::as_bytes(std::span(&sent, 1)),
                       {.peer = "b", .timeout = test_timeout});
      if (const pl::Transfer half = send(sent++); random() % 16 == 0) half.cancel();
    } else if (transfers.size() < steps) {
      const pl::Buffer y = b.allocate(4);
      if (const pl::Transfer half = b.receive(1, y, from_a); random() % 16 == 0) half.cancel();
      transfers.push_back(b.read(y));
    }
  }
  proxy.cut();
  // Until "a" notices and calls again, frames still pass through shared memory.
  REQUIRE(eventually([&] { return proxy.open_sockets() > 0; }));
  for (const auto& each : transfers) REQUIRE(each.wait_for(test_timeout));
  REQUIRE(eventually([&] { return !pl::attempt([&] { one.send_message(2, {}, {"b"}).get(); }); }));
  while (messages.size() < steps) messages.push_back(two.receive_message(1, {"a", test_timeout}));
  for (const auto* all : {&transfers, &messages}) {
    unsigned arrived = 0;
    for (unsigned step = 0; step < steps; ++step) {
      const pl::Failure failure = pl::attempt([&] {
        CHECK((*all)[step].get().as<unsigned>()[0] == step);
        ++arrived;
      });
      CHECK((!failure || std::string_view(failure->what()).find("timed out") == std::string::npos));
    }
    if (all == &transfers) CHECK(arrived < steps);
  }
  const pl::Transfer last = send(steps);
  const pl::Buffer y = b.allocate(4);
  b.receive(1, y, from_a).get();
  CHECK(download<unsigned>(y)[0] == steps);
  CHECK(peer_of(one, "b").incarnation == 1);
}

TEST_CASE("data sockets are opened by the first transfer that needs them, in either direction") {
  BehindProxy peers(test_timeout, over_sockets);
  CHECK(arrives(peers.two, "b", peers.one, "a", 64 << 10, pl::Route::tcp));
  CHECK(peers.proxy.open_sockets() == 1);
  SUBCASE("from the caller") {
    CHECK(arrives(peers.one, "a", peers.two, "b", mib, pl::Route::tcp));
  }
  SUBCASE("to the caller") { CHECK(arrives(peers.two, "b", peers.one, "a", mib, pl::Route::tcp)); }
  CHECK(eventually([&] { return peers.proxy.open_sockets() == 5; }));
}

TEST_CASE("a link whose data sockets stall is lost, though its heartbeats pass") {
  BehindProxy peers(500ms, over_sockets);
  REQUIRE((arrives(peers.one, "a", peers.two, "b", mib, pl::Route::tcp) &&
           eventually([&] { return peers.proxy.open_sockets() == 5; })));
  peers.proxy.swallow(1);  // One that is still joining would only be given up.
  const pl::Transfer unpaired = peers.b.receive(7, peers.b.allocate(4), from_a);
  CHECK_FAILS(unpaired.get(), peer_lost);
  REQUIRE(peers.both_become(PeerState::connected));
  CHECK(arrives(peers.one, "a", peers.two, "b", 8 * mib));
}

TEST_CASE("a link that stalls behind a proxy is lost once its peer answers a new call") {
  BehindProxy peers(500ms, over_sockets);
  peers.proxy.swallow();
  CHECK_FAILS(peers.send(0).get(), peer_lost);
  REQUIRE(peers.both_become(PeerState::connected));
  const pl::Transfer next = peers.send(1);
  CHECK_FALSE(peers.receive());
  CHECK(peers.receive() == 1U);
}

/// The runtime "a", and a worker "b" that it does not call.
struct Hub {
  [[nodiscard]] pl::Runtime start_worker(const std::string& name = "b") const {
    pl::Runtime worker(peer_options(name, 1));
    worker.add_peer("a", rt.address());
    REQUIRE(becomes(rt, name, PeerState::connected));
    return worker;
  }

  const Setting quiet{"PEERLANE_LOG", "off"};
  pl::Runtime rt{Parent::options(200ms)};
  pl::Device device = rt.device(0);
};

TEST_CASE_FIXTURE(Hub, "only a peer that has restarted counts from zero, and peers() shows it") {
  rt.add_peer("b");
  CHECK((peer_of(rt, "b").state == PeerState::connecting && peer_of(rt, "b").incarnation == 0));
  for (const std::uint64_t incarnation : {1U, 2U}) {
    {
      const pl::Runtime worker = start_worker();
      const pl::PeerInfo seen = peer_of(rt, "b");
      CHECK((seen.incarnation == incarnation && seen.route == usual_route()));
      CHECK(peer_of(worker, "a").address == rt.address());
      CHECK(arrives(rt, "a", worker, "b"));
      worker.device(0).send(98, worker.device(0).allocate(4), {.peer = "a"});
      CHECK(device.receive(98, device.allocate(4), to_b).get().incarnation == incarnation);
      device.send(99, device.allocate(4), to_b);
      worker.device(0).send(98, worker.device(0).allocate(4), {.peer = "a"}).cancel();
      worker.send_message(0, {}, {.peer = "a"}).get();
    }
    REQUIRE(becomes(rt, "b", PeerState::lost));
    CHECK((!peer_of(rt, "b").route && peer_of(rt, "b").reason.find("lost") != std::string::npos));
    CHECK_FAILS(device.send(99, device.allocate(4), {.peer = "b"}).get(), peer_lost);
  }
}

TEST_CASE_FIXTURE(Hub,
                  "a half with a timeout of its own waits for a peer that is slow to restart") {
  (void)start_worker();
  REQUIRE(becomes(rt, "b", PeerState::lost));
  const pl::Buffer y = device.allocate(4);
  const pl::Transfer got = device.receive(1, y, to_b);
  const auto heard = rt.receive_message(1, {.peer = "b", .timeout = test_timeout});
  CHECK_FAILS(rt.receive_message(2, {.peer = "b"}).get(), peer_lost);
  CHECK_FAILS(rt.receive_message(2, {"b", pl::Timeout::unless_lost(1h)}).get(), peer_lost);
  CHECK_FAILS(rt.receive_message(2, {"b", 1ms}).get(), timeout);
  CHECK_FAILS(rt.receive_message(2, {"b", 400ms}).get(), peer_lost);
  CHECK_FALSE((got.wait_for(0s) || heard.wait_for(0s)));
  const pl::Runtime worker = start_worker();
  worker.device(0).send(1, upload(worker.device(0), noise(4, 1)), {.peer = "a"});
  worker.send_message(1, noise(3, 2), {.peer = "a"});
  CHECK(holds(y, noise(4, 1)));
  CHECK(equal(heard.get(), noise(3, 2)));
}

TEST_CASE_FIXTURE(Hub, "each half waits the whole of peer_timeout for a lost peer") {
  (void)start_worker();
  REQUIRE(becomes(rt, "b", PeerState::lost));
  const auto earlier = rt.receive_message(1, {.peer = "b"});
  std::this_thread::sleep_for(120ms);
  const auto posted = std::chrono::steady_clock::now();
  CHECK_FAILS(rt.receive_message(2, {.peer = "b"}).get(), peer_lost);
  CHECK(std::chrono::steady_clock::now() - posted >= 200ms);
}

TEST_CASE_FIXTURE(Hub, "a delivered message outlasts its sender's restart") {
  for (const unsigned life : {1U, 2U}) {
    start_worker().send_message(1, noise(5, life), {.peer = "a"}).get();
    REQUIRE(becomes(rt, "b", PeerState::lost));
  }
  for (const unsigned life : {1U, 2U})
    CHECK(equal(rt.receive_message(1, {.peer = "b"}).get(), noise(5, life)));
}

TEST_CASE("at limits.peers a new caller takes the place of a lost one that left no message") {
  pl::RuntimeOptions options = Parent::options(test_timeout);
  options.limits.peers = 2;
  const Hub hub{.rt = pl::Runtime(options)};
  hub.start_worker("b").send_message(1, noise(5, 1), {.peer = "a"}).get();
  for (const char* name : {"c", "d"}) {
    (void)hub.start_worker(name);
    REQUIRE(becomes(hub.rt, name, PeerState::lost));
  }
  CHECK(equal(hub.rt.receive_message(1, {.peer = "b"}).get(), noise(5, 1)));
  CHECK_FAILS(hub.rt.receive_message(1, {.peer = "c"}), not_found);
  const pl::Runtime again = hub.start_worker("c");
  CHECK(peer_of(hub.rt, "c").incarnation > 1);
}

}  // namespace
