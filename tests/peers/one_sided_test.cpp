// Exposures of peers, messages from any of them, and news of them.
#include <csignal>
#include <mutex>
#include <thread>

#include "base/failure.hpp"
#include "tests/peers/proxy.hpp"
#include "tests/peers/support.hpp"

namespace {

using namespace test;

constexpr std::uint64_t exposed_bytes = 4 * mib;

/// Collects what `on_peer` tells.
class News {
 public:
  explicit News(const pl::Runtime& rt)
      : subscription(rt.on_peer([state = state_](const pl::PeerInfo& peer) {
          const std::lock_guard lock(state->mutex);
          state->text +=
              fmt::format("{} {} {};", peer.name, to_string(peer.state), peer.incarnation);
        })) {}

  [[nodiscard]] bool becomes(std::string_view wanted) const {
    return eventually([&] {
      const std::lock_guard lock(state_->mutex);
      return state_->text == wanted;
    });
  }

 private:
  struct State {
    std::mutex mutex;
    std::string text;
  };
  const std::shared_ptr<State> state_ = std::make_shared<State>();

 public:
  const pl::Subscription subscription;
};

/// "b" has exposed `x`, and "a" has found it.
struct Exposed : Linked {
  Data data = noise(exposed_bytes, 1);
  pl::Buffer x = upload(b, data);
  pl::Exposure exposure = two.expose("x", x, {.writable = true});
  pl::Remote remote = one.remote("b", "x").get();
};

/// With the child "b" in that role.
struct WithChild : Parent {
  pl::Remote start_owner() {
    child = start("b", "owner");
    rt.receive_message(1, {"b", test_timeout}).get();
    return rt.remote("b", "x").get();
  }

  std::unique_ptr<Child> child;
};

TEST_CASE_FIXTURE(Exposed, "a get and a put move any view of a peer's exposure") {
  CHECK((remote.size() == exposed_bytes && remote.peer() == "b" && remote.incarnation() == 1));
  const auto views = [](const auto& whole) {
    return std::vector{whole.slice(5, 0),
                       whole.slice(4096, 4096),
                       whole.slice(1, 3 * mib),
                       whole.slice(mib, mib).blocks(4096, {9, 200, 3, 4, 77}),
                       whole.strided({3, 100}, {-100'000, 48}, 16, mib),
                       whole.ranges({7, 3 * mib, 1000}, {1, 70'001, 13}).slice(1, 70'010)};
  };
  // The second is scattered over two allocations, and the third is pinned, which nobody can map.
  const pl::Buffer split =
      pl::concat({b.allocate(mib + 8).blocks(8, {9}), b.allocate(4 * mib - 8)});
  std::uint64_t seed = 1;
  for (const pl::Buffer& exposed : {x, split, b.allocate(exposed_bytes, {.pinned = true})}) {
    b.write(exposed, data);
    const pl::Exposure each = two.expose("each", exposed, {.writable = true});
    const std::vector<pl::Remote> theirs = views(one.remote("b", "each").get());
    for (std::size_t i = 0; i < theirs.size(); ++i) {
      CAPTURE(seed);
      const pl::Buffer there = views(exposed)[i];
      const pl::Buffer y = a.allocate(2 * there.size()).strided({there.size() / 2}, {4}, 2);
      const pl::Report got = a.get(theirs[i], y).get();
      CHECK(holds(y, download(there)));
      CHECK((got.bytes == y.size() && got.incarnation == 1 && got.route == usual_route()));
      const Data fresh = noise(y.size(), ++seed);
      a.put(upload(a, fresh), theirs[i]).get();
      CHECK(holds(there, fresh));
    }
    CHECK(holds(exposed.slice(0, 1), std::span(data).first(1)));
    each.withdraw().get();
  }
  CHECK(a.get(remote, a.allocate(exposed_bytes), {.route = pl::Route::tcp}).get().route ==
        pl::Route::tcp);
  CHECK_FAILS(a.put(a.allocate(8), remote.slice(0, 8), {.route = pl::Route::direct}).get(),
              unavailable, "insisted");
}

TEST_CASE_FIXTURE(Exposed, "a notification comes once the bytes have landed, and takes no turn") {
  const pl::Transfer waiting = b.receive(0, b.allocate(8), from_a);
  for (std::uint64_t round = 0; round < 10; ++round) {
    const Data fresh = noise(exposed_bytes >> 2 * (round % 6), round);
    const pl::MessageFuture told = two.receive_message(7, {pl::any_peer});
    a.put(upload(a, fresh), remote.slice(0, fresh.size()),
          {.notify = {{7, std::as_bytes(std::span(&round, 1))}}});
    CHECK((told.get().as<std::uint64_t>()[0] == round && told.get().peer == "a"));
    CHECK(holds(x.slice(0, fresh.size()), fresh));

    const pl::Buffer y = a.allocate(fresh.size());
    a.get(remote.slice(0, y.size()), y, {.notify = {{8}}});
    two.receive_message(8, {"a"}).get();
    b.fill(x, 0U).get();
    CHECK(holds(y, fresh));
  }
  a.sync();
  CHECK(!waiting.wait_for(0s));
  a.send(0, a.allocate(8), to_b).get();
}

TEST_CASE_FIXTURE(Exposed, "an access is ordered, timed and cancelled like a half") {
  const pl::Buffer y = a.allocate(8);
  a.receive(1, y);
  const pl::Transfer put = a.put(y, remote.slice(0, 8));
  const pl::Transfer timed = a.put(y, remote.slice(8, 8), {.timeout = 1ms, .notify = {{7}}});
  const pl::Transfer cancelled = a.put(y, remote.slice(16, 8));
  CHECK_FAILS(timed.get(), timeout, "put into", "receive 1");
  CHECK(cancelled.cancel());
  a.get(remote.slice(24, 8), y);
  a.send(1, upload(a, noise(8, 9)));
  put.get();
  CHECK(holds(y, std::span(data).subspan(24, 8)));
  CHECK(
      (holds(x.slice(0, 8), noise(8, 9)) && holds(x.slice(8, 16), std::span(data).subspan(8, 16))));

  CHECK(a.receive(2, y).cancel());
  CHECK_FAILS(a.put(y, remote.slice(8, 8)).get(), dependency_failed, "cancelled");
  CHECK_FAILS(two.receive_message(7, {"a", 0s}).get(), timeout, "message");
  CHECK((one.stats().failed_turns == 1 && two.stats().failed_turns == 0));
}

TEST_CASE_FIXTURE(Exposed, "no byte moves once a withdrawal has settled") {
  for (int round = 0; round < scaled(20); ++round) {
    const pl::Buffer source = upload(a, data);
    std::vector<pl::Buffer> places;
    std::vector<pl::Transfer> gets;
    std::vector<pl::Transfer> puts;
    for (int i = 0; i < 4; ++i) {
      gets.push_back(a.get(remote, places.emplace_back(a.allocate(exposed_bytes))));
      puts.push_back(a.put(source, remote));
    }
    std::this_thread::sleep_for(round * 150us);
    exposure.withdraw().get();
    b.fill(x, std::uint8_t{0x55}).get();
    const auto succeeds = [](const pl::Transfer& access) {
      const pl::Failure failure = pl::attempt([&] { access.get(); });
      CHECK((!failure || failure->code() == pl::Errc::not_found));
      return !failure;
    };
    for (std::size_t i = 0; i < gets.size(); ++i)
      CHECK((!succeeds(gets[i]) || holds(places[i], data)));
    for (const pl::Transfer& put : puts) succeeds(put);
    CHECK_FAILS(a.put(source, remote).get(), not_found, "withdrawn");
    CHECK(holds(x, repeated(exposed_bytes, 0x55)));

    b.write(x, data);
    exposure = two.expose("x", x, {.writable = true});
    const pl::Remote old = std::exchange(remote, one.remote("b", "x").get());
    CHECK_FAILS(a.get(old, source).get(), not_found, "withdrawn");
  }
}

TEST_CASE_FIXTURE(WithChild, "a paused owner serves what is mapped, and holds up nothing else") {
  const pl::Remote remote = start_owner();
  const pl::Buffer y = upload(device, repeated(exposed_bytes, 0));
  child->signal(SIGSTOP);
  const bool is_mapped = usual_route() == pl::Route::ipc;
  if (is_mapped) {
    device.get(remote, y, {.timeout = test_timeout}).get();
    CHECK(holds(y, noise(exposed_bytes, 1)));
  }
  if (is_mapped && shared_gpu(device) >= 0) {
    device.put(upload(device, noise(4096, 2)), remote.slice(0, 4096), {.timeout = test_timeout})
        .get();
    device.get(remote.slice(0, 4096), y.slice(0, 4096), {.timeout = test_timeout}).get();
    CHECK(holds(y.slice(0, 4096), noise(4096, 2)));
  }
  std::this_thread::sleep_for(a_while);  // Until all its threads have stopped.
  CHECK_FAILS(device.get(remote, y, {.timeout = a_while, .notify = {{7}}}).get(), timeout, "get");
  const pl::Transfer served = device.get(remote, y, {.route = pl::Route::tcp});
  CHECK(served.cancel());
  CHECK(served.wait_for(test_timeout));
  device.fill(y, std::uint8_t{0x55}).get();
  child->signal(SIGCONT);
  device.get(remote, device.allocate(exposed_bytes), {.route = pl::Route::tcp}).get();
  CHECK(holds(y, repeated(exposed_bytes, 0x55)));
}

TEST_CASE_FIXTURE(WithChild, "a Remote ends with its owner's process, and on_peer tells") {
  const News news(rt);
  const pl::Remote old = start_owner();
  const pl::Buffer y = upload(device, repeated(exposed_bytes, 7));
  child = nullptr;
  CHECK(news.becomes("b connected 1;b lost 1;"));
  CHECK_FAILS(device.get(old, y, {.timeout = 1ms}).get(), timeout, "connection");
  const pl::Transfer waiting = device.get(old, y, {.timeout = test_timeout});
  const pl::Remote fresh = start_owner();
  CHECK_FAILS(waiting.get(), not_found, "restarted");
  y.clear_failure();
  CHECK_FAILS(device.put(y, old).get(), not_found, "restarted");
  CHECK(holds(y, repeated(exposed_bytes, 7)));
  CHECK(device.get(fresh, y).get().incarnation == 2);
  CHECK(holds(y, noise(exposed_bytes, 1)));

  CHECK(news.becomes("b connected 1;b lost 1;b connected 2;"));
  const News later(rt);
  news.subscription.cancel();
  child->signal(SIGSTOP);
  rt.remove_peer("b");
  CHECK(later.becomes("b connected 2;b lost 2;"));
  CHECK(news.becomes("b connected 1;b lost 1;b connected 2;"));
}

TEST_CASE_FIXTURE(WithChild, "a user that is paused or killed holds up no withdrawal") {
  for (const int signal : {SIGSTOP, SIGKILL}) {
    const pl::Buffer x = upload(device, noise(exposed_bytes, 1));
    const pl::Exposure exposure = rt.expose("x", x, {.writable = true});
    child = start("b", "user");
    for (int i = 0; i < 3; ++i) rt.receive_message(7, {"b", test_timeout}).get();
    signal == SIGSTOP ? child->pause() : child->signal(signal);
    REQUIRE(exposure.withdraw().wait_for(test_timeout));
    device.fill(x, std::uint8_t{0x55}).get();
    child->signal(SIGCONT);
    if (signal == SIGSTOP)
      CHECK(rt.receive_message(1, {"b", test_timeout}).get().as<pl::Errc>()[0] ==
            pl::Errc::not_found);
    CHECK(holds(x, repeated(exposed_bytes, 0x55)));
    while (!pl::attempt([&] { rt.receive_message(7, {"b", 0s}).get(); })) {
    }
    child = nullptr;
    REQUIRE(becomes(rt, "b", pl::PeerState::lost));
  }
}

TEST_CASE("a Remote lasts through a cut link, and accesses leave no turn") {
  const pl::Runtime one(peer_options("a"));
  pl::Runtime two(peer_options("b", 1));
  Proxy proxy(two.address());
  const pl::Device a = one.device(0);
  two.expose("x", two.device(0).allocate(3 * mib), {.writable = true});
  one.add_peer("b", proxy.address());
  const pl::Remote whole = one.remote("b", "x").get();
  for (std::uint64_t round = 0; round < 3; ++round) {
    const Data data = noise(mib, round + 1);
    const pl::Buffer source = upload(a, data);
    const pl::Remote remote = whole.slice(round * mib, mib);
    for (int i = 0; i < 8; ++i) {
      a.put(source, remote);
      a.get(remote, a.allocate(mib));
    }
    proxy.cut();
    const pl::Failure failure = pl::attempt([&] { a.sync(); });
    CHECK((!failure || failure->code() == pl::Errc::peer_lost));
    const pl::Buffer y = a.allocate(mib);
    if (failure)
      CHECK(eventually([&] { return !pl::attempt([&] { a.put(source, remote).get(); }); }));
    CHECK(eventually([&] { return !pl::attempt([&] { a.get(remote, y).get(); }); }));
    CHECK(holds(y, data));
  }
  CHECK((one.stats().failed_turns == 0 && two.stats().failed_turns == 0));
  two.close();
  CHECK(two.stats().bytes_in_use == 0);
}

TEST_CASE("an exposure of more segments than may be mapped is relayed, and says so") {
  const Linked linked([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 2; });
  std::vector<pl::Buffer> parts(4);
  for (pl::Buffer& part : parts) part = linked.b.allocate(70 * mib).slice(0, 4096);
  const Data data = noise(4 * 4096, 1);
  linked.b.write(pl::concat(parts), data);
  linked.two.expose("x", pl::concat(parts));
  const pl::Buffer y = linked.a.allocate(data.size());
  for (int round = 0; round < 20; ++round) {
    const pl::Report report = linked.a.get(linked.one.remote("b", "x").get(), y).get();
    CHECK(holds(y, data));
    if (report.route == pl::Route::ipc)
      CHECK(report.reason.find("ipc_mappings") != std::string::npos);
  }
}

TEST_CASE("look-ups that have given up take no room at the owner") {
  const Linked linked([](pl::RuntimeOptions& options) { options.limits.pending_operations = 8; });
  const pl::Buffer x = linked.b.allocate(8);
  linked.b.receive(1, x);
  linked.two.expose("x", x);
  linked.one.send_message(1, {}, {"b"}).get();
  for (int i = 0; i < 20; ++i)
    CHECK_FAILS(linked.one.remote("b", "x", {1ms}).get(), timeout, "the work that 'b' had queued");
}

TEST_CASE_FIXTURE(Exposed, "a runtime's own accesses finish when it closes") {
  const pl::Remote own = two.remote("", "x").get();
  const pl::Buffer y = b.allocate(exposed_bytes);
  b.send(1, y);  // Only the close ends this, so the get begins after that.
  const pl::Transfer get = b.get(own, y);
  two.close();
  CHECK(get.get().bytes == exposed_bytes);
  CHECK_FAILS(two.expose("y", y), shutting_down);
}

TEST_CASE("any_peer serves its senders in turn, and names them") {
  pl::Runtime server(peer_options("a"));
  const pl::MessageOptions any{pl::any_peer, test_timeout};
  const pl::MessageFuture first = server.receive_message(1, any);
  CHECK(server.pending().at(0).waits_for == "a message of id 1 from any peer");
  std::string heard;
  for (const char* name : {"b", "c"}) {
    const pl::Runtime client(peer_options(name, 1));
    client.add_peer("a", server.address());
    for (const char text : {'1', '2', '3'})
      client.send_message(1, std::as_bytes(std::span(&text, 1)), {"a"}).get();
  }
  CHECK((first.get().peer == "b" && first.get().incarnation == 1));
  CHECK(server.receive_message(1, {"c"}).get().as<char>()[0] == '1');
  for (int i = 0; i < 4; ++i) {
    const pl::Message message = server.receive_message(1, any).get();
    heard += message.peer + message.as<char>()[0];
  }
  CHECK(heard == "b2c2b3c3");
  CHECK_FAILS(server.receive_message(1, {pl::any_peer, 1ms}).get(), timeout, "any peer");
  server.send_message(1, {}).get();
  CHECK(server.receive_message(1, any).get().peer.empty());
  const pl::MessageFuture last = server.receive_message(1, any);
  server.close();
  CHECK_FAILS(last.get(), shutting_down, "closed");
}

TEST_CASE("a node's clients expose to its peers, access theirs, and hear of them") {
  const LocalNode node({.runtime = peer_options("a")});
  pl::Runtime client = node.connect();
  const pl::Device a = client.device(0);
  const News news(client);
  const pl::Runtime peer(peer_options("b", 1));
  const pl::Device b = peer.device(0);
  const pl::Buffer x = upload(a, noise(mib, 1));
  const pl::Buffer y = upload(b, noise(mib, 2));
  client.expose("x", x.blocks(mib / 4, {3, 0, 1}));
  peer.expose("y", y, {.writable = true});
  peer.add_peer("a", client.address());
  CHECK(news.becomes("b connected 1;"));

  const pl::Remote on_node = peer.remote("a", "x").get();
  const pl::Buffer z = b.allocate(mib / 4);
  b.get(on_node.slice(0, z.size()), z, {.notify = {{7}}}).get();
  CHECK(holds(z, download(x.slice(3 * mib / 4, z.size()))));
  const pl::Message told = client.receive_message(7, {pl::any_peer}).get();
  CHECK((told.peer == "b" && told.incarnation == 1));
  const pl::Remote on_peer = client.remote("b", "y").get();
  a.put(x.slice(0, 300), on_peer.ranges({900, 0}, {100, 200}), {.notify = {{8}}});
  peer.receive_message(8, {"a", test_timeout}).get();
  CHECK(holds(y.ranges({900, 0}, {100, 200}), download(x.slice(0, 300))));
  CHECK(a.get(on_peer, a.allocate(mib)).get().route == usual_route());

  client.close();
  CHECK_FAILS(b.get(on_node.slice(0, z.size()), z).get(), not_found, "withdrawn");
}

}  // namespace

void test::play_one_sided(const pl::Runtime& rt, bool is_owner) {
  const pl::Device device = rt.device(0);
  const Data data = noise(exposed_bytes, 1);
  const pl::Buffer own = upload(device, data);
  const pl::Failure failure = pl::attempt([&] {
    if (is_owner) return void(rt.expose("x", own, {.writable = true}));
    const pl::Remote remote = rt.remote("a", "x").get();
    while (true) {
      device.get(remote, own, {.notify = {{7}}});
      device.put(own, remote).get();
      if (!holds(own, data)) pl::raise(pl::Errc::unavailable, "wrong bytes");
    }
  });
  pl::Errc code = failure ? failure->code() : pl::Errc{};
  if (code == pl::Errc::dependency_failed) code = pl::attempt([&] { device.sync(); })->code();
  rt.send_message(1, std::as_bytes(std::span(&code, 1)), {"a"});
  while (true) std::this_thread::sleep_for(1h);
}
