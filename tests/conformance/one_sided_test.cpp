// Exposures within one runtime, or one node. tests/peers has those of peers.
#include "tests/support/rig.hpp"

namespace {

using namespace test;

Data pieces_of(const Data& whole, const std::vector<std::uint64_t>& offsets,
               const std::vector<std::uint64_t>& sizes) {
  Data picked;
  for (std::size_t i = 0; i < offsets.size(); ++i)
    picked.insert(picked.end(), whole.data() + offsets[i], whole.data() + offsets[i] + sizes[i]);
  return picked;
}

TEST_CASE_FIXTURE(Pair, "ranges names pieces of any length, in their order") {
  const Data data = noise(1000, 1);
  const pl::Buffer x = upload(a, data);
  const std::vector<std::uint64_t> offsets{990, 3, 500, 10, 1000, 3};
  const std::vector<std::uint64_t> sizes{10, 7, 0, 301, 0, 1};
  const Data picked = pieces_of(data, offsets, sizes);
  CHECK(holds(x.ranges(offsets, sizes), picked));
  CHECK(holds(x.ranges(offsets, sizes).ranges({8, 0}, {5, 2}), pieces_of(picked, {8, 0}, {5, 2})));
  CHECK(x.ranges({10, 20}, {10, 5}).contiguous());
  CHECK(x.ranges({}, {}).size() == 0);
  CHECK_FAILS(x.ranges({0, 991}, {1, 10}), invalid_argument, "range 1", "991", "1000");
  CHECK_FAILS(x.ranges({~std::uint64_t{0}}, {2}), invalid_argument, "range 0");
  CHECK_FAILS(x.ranges({0, 1}, {1}), invalid_argument, "2 offsets and 1 sizes");
  CHECK_FAILS(a.fill(x.ranges(offsets, sizes), std::uint8_t{0}), invalid_argument, "twice");
}

TEST_CASE_FIXTURE(Pair, "a get and a put move any view, on each route, and notify") {
  for (const pl::TransferOptions& way : routes()) {
    const Data data = noise(4096, 2);
    const pl::Buffer x = upload(a, data);
    const pl::Exposure exposure = rt.expose("x", x, {.writable = true});
    const pl::Remote remote = rt.remote("", "x").get();
    CHECK((remote.size() == 4096 && remote.writable() && remote.name() == "x" &&
           remote.peer().empty() && remote.incarnation() == 0));
    const pl::Buffer y = b.allocate(1024);
    const pl::Report report =
        b.get(remote.blocks(512, {5, 1}), y, {.route = way.route, .notify = {{7, data}}}).get();
    CHECK((report.bytes == 1024 && report.route == way.route.value_or(report.route)));
    CHECK(holds(y, pieces_of(data, {2560, 512}, {512, 512})));
    const pl::Message told = rt.receive_message(7, {pl::any_peer, 0s}).get();
    CHECK((equal(told, data) && told.peer.empty()));

    const pl::Route back = way.route == pl::Route::staged ? *way.route : rt.route(b, a).route;
    b.put(y, pl::concat({remote.slice(4000, 24), remote.slice(0, 1000)}), {.route = back}).get();
    CHECK(holds(x.ranges({4000, 0}, {24, 1000}), download(y)));
    CHECK(holds(x.slice(1000, 3000), pieces_of(data, {1000}, {3000})));
    exposure.withdraw().get();
  }
}

TEST_CASE_FIXTURE(Pair, "an access that cannot be is refused, and touches nothing") {
  const pl::Buffer x = upload(a, repeated(64, 1));
  const pl::Buffer y = upload(a, repeated(64, 2));
  CHECK_FAILS(rt.remote("", "x").get(), not_found, "nothing is exposed as", "x");
  CHECK_FAILS(rt.remote("nobody", "x"), not_found, "no peer");
  CHECK_FAILS(rt.expose("", x), invalid_argument, "1 to 255");
  CHECK_FAILS(rt.expose("x", pl::concat({x, x}), {.writable = true}), invalid_argument, "twice");
  const pl::Exposure exposure = rt.expose("x", x);
  rt.expose("y", y, {.writable = true});
  CHECK_FAILS(rt.expose("x", y), invalid_argument, "already");
  const pl::Remote read_only = rt.remote("", "x").get();
  const pl::Remote writable = rt.remote("", "y").get();
  CHECK_FAILS(read_only.slice(60, 5), invalid_argument, "do not fit");
  CHECK_FAILS(read_only.blocks(32, {2}), invalid_argument, "index 0");
  CHECK_FAILS(read_only.strided({2}, {-8}, 8), invalid_argument, "reaches");
  CHECK_FAILS(pl::concat({read_only, writable}), invalid_argument, "different exposures");
  CHECK_FAILS(a.get(read_only, y.slice(0, 8)), size_mismatch, "64", "8");
  CHECK_FAILS(a.put(y, read_only), invalid_argument, "read-only");
  CHECK_FAILS(a.put(x, writable.blocks(32, {1, 1})), invalid_argument, "twice");
  CHECK_FAILS(a.get(writable.blocks(8, {0, 5, 2}), y.slice(8, 24)), invalid_argument, "overlap");
  CHECK_FAILS(a.get(pl::Remote(), y), invalid_argument, "empty");
  CHECK_FAILS(Pair().a.get(read_only, y), invalid_argument, "another runtime");
  CHECK_FAILS(rt.send_message(1, {}, {pl::any_peer}), invalid_argument, "only receive_message");

  exposure.withdraw().get();
  rt.expose("x", x);
  CHECK_FAILS(a.get(read_only, y, {.notify = {{7}}}).get(), not_found, "withdrawn");
  CHECK_FAILS(rt.receive_message(7, {pl::any_peer, 0s}).get(), timeout, "any peer");
  CHECK_FAILS(download(y), dependency_failed, "withdrawn");
  y.clear_failure();
  CHECK((holds(x, repeated(64, 1)) && holds(y, repeated(64, 2))));
  exposure.withdraw().get();  // It is not the new one's.
  CHECK(rt.remote("", "x").get().size() == 64);
}

TEST_CASE_FIXTURE(Pair, "an exposure follows the earlier work on it, and no later work") {
  const pl::Buffer x = a.allocate(64);
  const pl::Buffer y = b.allocate(64);
  a.receive(1, x);
  rt.expose("x", x);
  const pl::Future<pl::Remote> found = rt.remote("", "x");
  CHECK(!found.wait_for(a_while));
  b.send(1, upload(b, noise(64, 3)));
  const pl::Remote remote = found.get();
  const pl::Transfer later = a.receive(2, x);
  b.get(remote, y).get();
  CHECK(holds(y, noise(64, 3)));

  CHECK(later.cancel());
  rt.expose("marked", x);
  CHECK_FAILS(rt.remote("", "marked").get(), dependency_failed, "cancelled");
}

TEST_CASE_FIXTURE(Pair,
                  "a writable exposure waits for readers too, and its failure marks nothing") {
  const Data data = noise(64, 3);
  const pl::Buffer x = upload(a, data);
  a.send(1, x.blocks(8, {0, 7, 2, 5, 4}));
  rt.expose("x", x, {.writable = true});
  const pl::Future<pl::Remote> found = rt.remote("", "x");
  CHECK(!found.wait_for(a_while));
  CHECK(holds(x, data));
  b.receive(1, b.allocate(40));
  CHECK(found.get().size() == 64);

  const pl::Transfer receive = a.receive(2, x.slice(0, 4));
  rt.expose("failed", x, {.writable = true});
  CHECK(receive.cancel());
  rt.expose("marked", x, {.writable = true});
  for (const char* name : {"failed", "marked"})
    CHECK_FAILS(rt.remote("", name).get(), dependency_failed, "cancelled");
  CHECK_FAILS(download(x.slice(0, 4)), dependency_failed, "cancelled");
  CHECK(holds(x.slice(4, 60), std::span(data).subspan(4)));
}

TEST_CASE("what has been withdrawn or cancelled leaves the queue, and a full one refuses expose") {
  const Pair pair({.pending_operations = 8});
  const pl::Buffer x = pair.a.allocate(8);
  const pl::Buffer y = upload(pair.a, repeated(8, 1));
  pair.a.receive(1, x);
  for (std::uint64_t id = 2; id < 40; ++id) {
    pair.rt.expose("x", x, {.writable = id % 2 == 0}).withdraw().get();
    CHECK(pair.a.send(id, x).cancel());
  }
  for (int i = 0; i < 7; ++i) pair.rt.expose(std::to_string(i), x);
  CHECK_FAILS(pair.rt.expose("y", y, {.writable = true}), resource_limit, "pending_operations");
  pair.b.send(1, pair.b.allocate(8)).get();
  pair.rt.expose("y", y);
  CHECK(holds(y, repeated(8, 1)));
}

TEST_CASE_FIXTURE(Pair, "withdraw stops the accesses that wait, and gives the memory back") {
  const pl::Exposure exposure = rt.expose("x", a.allocate(mib), {.writable = true});
  const pl::Remote remote = rt.remote("", "x").get();
  const pl::Buffer y = b.allocate(mib);
  const pl::Transfer gate = b.receive(1, y);
  const pl::Transfer put = b.put(y, remote);
  const pl::Transfer timed = b.get(remote, y, {.timeout = 1ms});
  const pl::Transfer cancelled = b.get(remote, y);
  CHECK_FAILS(timed.get(), timeout, "get from");
  CHECK(cancelled.cancel());
  CHECK(a.memory_usage().device.bytes_in_use >= mib);
  exposure.withdraw().get();
  CHECK(a.memory_usage().device.bytes_in_use == 0);
  CHECK_FAILS(put.get(), not_found, "put into", "withdrawn");
  CHECK(rt.stats().failed_turns == 0);
}

TEST_CASE("exposures and notifications are bounded") {
  const Pair pair({.message_bytes = 100, .kept_buffers = 1});
  const pl::Buffer x = pair.a.allocate(8);
  pair.rt.expose("x", x);
  CHECK_FAILS(pair.rt.expose("y", x), resource_limit, "kept_buffers");
  const pl::Remote remote = pair.rt.remote("", "x").get();
  const auto get = [&](std::uint64_t bytes) {
    const Data text = noise(bytes, 1);
    pair.b.get(remote, pair.b.allocate(8), {.notify = {{1, text}}}).get();
  };
  CHECK_FAILS(get(mib + 1), resource_limit, "a message may have");
  get(60);
  CHECK_FAILS(get(60), resource_limit, "notification failed", "message_bytes");
}

}  // namespace
