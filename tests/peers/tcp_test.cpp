// What is particular to the `tcp` route: eager sends, and the life of data sockets.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "tests/peers/proxy.hpp"
#include "tests/peers/raw_peer.hpp"

namespace test::wire {
namespace {

/// What `Raw` agrees on: chunks of 1 KiB, and four of those for eager sends.
constexpr std::uint64_t chunk = 1024;
constexpr std::uint64_t window_chunks = 4;

std::string text_of(const Data& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string eager_send(std::uint64_t serial, std::uint64_t id, const Data& bytes) {
  return header(offer, 0, serial, id, bytes.size()) + header(set, 0, serial) +
         header(data, bytes.size(), serial) + text_of(bytes);
}

TEST_CASE_FIXTURE(Listening, "a small send needs no answer before its bytes, within a window") {
  const Raw raw(path);
  raw.join();
  // A GPU's send that is posted without a connection is staged for `ipc`, and is not eager.
  REQUIRE(becomes(rt, "0", pl::PeerState::connected));
  const Data bytes = noise(chunk, 1);
  const pl::Buffer x = upload(device, bytes);
  std::uint64_t serial = 0;
  const auto send = [&](bool is_eager) {
    pl::Transfer sent = device.send(++serial, x, {.peer = "0"});
    REQUIRE(raw.next_frame() == header(offer, 0, serial, serial, chunk));
    REQUIRE(raw.next_frame() == header(set, 0, serial));
    if (is_eager) REQUIRE(raw.next_frame() == header(data, chunk, serial));
    if (is_eager) CHECK(raw.receive_bytes(chunk) == text_of(bytes));
    return sent;
  };
  std::vector<pl::Transfer> sent;
  while (sent.size() <= window_chunks) sent.push_back(send(sent.size() < window_chunks));

  // A route, a refusal and a cancel each give room back. Bytes that have gone do not go again.
  raw.send_bytes(header(ready, 0, 1) + header(done, 0, 1) + header(refuse, 0, 2, 0, 0, 7));
  CHECK(sent[0].get().route == pl::Route::tcp);
  REQUIRE(sent[1].wait_for(test_timeout));
  raw.send_bytes(header(paired, 0, 3) + header(ready, 0, 5));
  REQUIRE(raw.next_frame() == header(data, chunk, 5));
  CHECK(raw.receive_bytes(chunk) == text_of(bytes));
  CHECK(sent[2].cancel());
  const std::string withdrawal = raw.next_frame();
  REQUIRE(withdrawal[0] == withdraw);
  (void)raw.receive_bytes(static_cast<std::uint8_t>(withdrawal[4]));
  for (const bool is_eager : {true, true, true, false}) send(is_eager);
  CHECK(!sent[3].wait_for(0s));
}

TEST_CASE_FIXTURE(Listening, "eager bytes wait for their receive, and count against the window") {
  const Raw raw(path);
  raw.join();
  std::uint64_t serial = 0;
  const auto send = [&] {
    ++serial;
    // Frames may be cut anywhere.
    const std::string frames = eager_send(serial, serial, noise(chunk, serial));
    for (std::size_t at = 0, size = 7 * serial; at < frames.size(); at += size)
      raw.send_bytes(frames.substr(at, size));
    REQUIRE(raw.next_frame() == header(waiting, 0, serial));
  };
  while (serial < window_chunks) send();
  const pl::Buffer z = upload(device, repeated(chunk, 0));
  device.receive(3, z, {.peer = "0"}).get();
  CHECK(holds(z, noise(chunk, 3)));
  if (const std::string first = raw.next_frame(); first != header(ready, 0, 3))
    CHECK((first == header(paired, 0, 3) && raw.next_frame() == header(ready, 0, 3)));
  CHECK(raw.next_frame() == header(done, 0, 3));

  raw.send_bytes(header(withdraw, 0, 2, 0, 0, static_cast<int>(pl::Errc::cancelled)));
  send();
  send();
  CHECK_FAILS(device.receive(2, z, {.peer = "0"}).get(), cancelled);
  z.clear_failure();
  CHECK(holds(z, noise(chunk, 3)));
  const pl::Transfer other = device.receive(99, z, {.peer = "0"});
  raw.send_bytes(eager_send(serial + 1, 98, noise(1, 1)));
  CHECK_FAILS(other.get(), peer_lost, "not asked for");
}

TEST_CASE("more small sends than the window holds meet their receives in any order") {
  for (const bool uses_tls : {false, true}) {
    const Linked linked([&](pl::RuntimeOptions& options) {
      options.limits.ipc_mappings = 0;
      options.limits.staging_bytes = 256 << 10;
      if (uses_tls) options.tls.emplace();
    });
    constexpr std::uint64_t count = 600;
    constexpr std::uint64_t slot = 8192;
    const Data bytes = noise(count * slot, 1);
    const pl::Buffer x = upload(linked.a, bytes);
    const pl::Buffer y = upload(linked.b, repeated(bytes.size(), 0));
    Data expected = repeated(bytes.size(), 0);
    const auto size_of = [](std::uint64_t id) { return id * id % (slot + 1); };
    std::vector<std::uint64_t> ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    for (const std::uint64_t id : ids) {
      linked.a.send(id, x.slice(id * slot, size_of(id)), to_b);
      std::memcpy(&expected[id * slot], &bytes[id * slot], size_of(id));
    }
    std::ranges::shuffle(ids, std::mt19937(1));
    for (const std::uint64_t id : ids)
      linked.b.receive(id, y.slice(id * slot, size_of(id)), from_a);
    linked.a.sync();
    CHECK(holds(y, expected));
  }
}

TEST_CASE("an owner that has posted no transfer serves a flood of small accesses") {
  const Linked linked([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 0; });
  constexpr std::uint64_t count = 500;
  const Data bytes = noise(count * 8, 1);
  linked.two.expose("x", linked.b.allocate(bytes.size()), {.writable = true});
  const pl::Remote remote = linked.one.remote("b", "x").get();
  const pl::Buffer x = upload(linked.a, bytes);
  const pl::Buffer y = linked.a.allocate(bytes.size());
  const pl::AccessOptions options{.timeout = test_timeout};
  for (std::uint64_t at = 0; at < bytes.size(); at += 8)
    linked.a.put(x.slice(at, 8), remote.slice(at, 8), options);
  linked.a.sync();
  for (std::uint64_t at = 0; at < bytes.size(); at += 8)
    linked.a.get(remote.slice(at, 8), y.slice(at, 8), options);
  CHECK(holds(y, bytes));
}

TEST_CASE("idle data sockets are closed, and come back for a transfer in either direction") {
  const auto options = [](const char* name, std::size_t device) {
    pl::RuntimeOptions made = peer_options(name, device);
    made.limits.ipc_mappings = 0;
    // The shorter sets the pace, and the caller's own must let a busy machine open sockets.
    made.peer_timeout = device == 0 ? 60s : 1s;
    return made;
  };
  const pl::Runtime one(options("a", 0));
  const pl::Runtime two(options("b", 1));
  Proxy proxy(two.address());
  one.add_peer("b", proxy.address());
  two.add_peer("a");
  const auto become = [&](std::size_t count) {
    return eventually([&] { return proxy.open_sockets() == count; });
  };

  // The listener's send is ready only when the sockets that were opened for it have gone.
  const pl::Device b = two.device(0);
  const pl::Buffer x = b.allocate(mib);
  const pl::Buffer y = one.device(0).allocate(mib);
  b.receive(1, x);
  b.send(2, x, from_a);
  const pl::Transfer got = one.device(0).receive(2, y, {.peer = "b", .route = pl::Route::tcp});
  REQUIRE((become(5) && become(1)));
  b.send(1, upload(b, noise(mib, 1)));
  REQUIRE(got.wait_for(test_timeout));
  CHECK(holds(y, noise(mib, 1)));

  REQUIRE(become(1));
  CHECK(arrives(one, "a", two, "b", 3 * mib, pl::Route::tcp));
}

}  // namespace
}  // namespace test::wire

// A sanitizer needs its own `operator new`.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
namespace test::wire {
namespace {

constexpr std::size_t scarce_bytes = 60'000;
/// The next allocation of a little more than that fails.
std::atomic<bool> is_scarce{false};

TEST_CASE("a frame that finds no memory for its body ends the connection, and is never sent") {
  if (rig().devices[0] != "host" || rig().devices[1] != "host") return skip("one rig is enough");
  const Linked linked([](pl::RuntimeOptions& options) { options.limits.ipc_mappings = 0; });
  const pl::Buffer x = upload(linked.a, noise(scarce_bytes, 1));
  linked.a.sync();
  linked.one.send_message(0, {}, {.peer = "b"}).get();
  const pl::Transfer got = linked.b.receive(1, linked.b.allocate(scarce_bytes), from_a);
  is_scarce = true;
  const pl::Transfer sent = linked.a.send(1, x, to_b);
  CHECK_FAILS(got.get(), peer_lost);
  CHECK_FAILS(sent.get(), peer_lost);
  CHECK(!is_scarce.exchange(false));
}

}  // namespace
}  // namespace test::wire

// NOLINTNEXTLINE(misc-new-delete-overloads): the library's `delete` calls `free`
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  using namespace test::wire;
  const bool fails =
      bytes > scarce_bytes && bytes < scarce_bytes + 1000 && is_scarce.exchange(false);
  void* const memory = fails ? nullptr : std::malloc(std::max<std::size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
#endif
