// When UCX is taken, and what a report says when it is not.
#include <dlfcn.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "net/fabric.hpp"
#include "tests/peers/support.hpp"

namespace test::ucx {
namespace {

const pl::TransferOptions by_ucx{.peer = "b", .timeout = test_timeout, .route = pl::Route::ucx};

void apart(pl::RuntimeOptions& options) { options.limits.ipc_mappings = 0; }

pl::Transfer post(const Linked& peers, const pl::TransferOptions& options) {
  peers.a.send(1, upload(peers.a, noise(100, 1)), options);
  return peers.b.receive(1, peers.b.allocate(100), from_a);
}

/// Whether transfers in both directions take `tcp`, and both of their reports have those words.
bool takes_tcp(const Linked& peers, std::string_view words) {
  const pl::Transfer there = peers.a.send(2, upload(peers.a, noise(100, 1)), to_b);
  const pl::Transfer back = peers.b.send(2, upload(peers.b, noise(100, 1)), from_a);
  const std::array halves{there, back, peers.b.receive(2, peers.b.allocate(100), from_a),
                          peers.a.receive(2, peers.a.allocate(100), to_b)};
  return std::ranges::all_of(halves, [&](const pl::Transfer& half) {
    return half.get().route == pl::Route::tcp && half.get().reason.find(words) != std::string::npos;
  });
}

bool is_loaded() { return pl::read_file("/proc/self/maps").find("libucp") != std::string::npos; }

// The next two come first, since UCX is loaded for good.
TEST_CASE("UCX is not loaded without an adapter, and one that cannot be loaded is named") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  if (is_loaded()) return skip("an earlier case has loaded UCX");
  const Setting no_transports("PEERLANE_UCX_TLS", "");
  CHECK_FAILS(post(Linked(apart), by_ucx).get(), unavailable, "no active RDMA adapter");
  const Setting rdma("PEERLANE_RDMA", "1");
  const Setting absent("PEERLANE_UCX", "none-such");
  const std::string log = stderr_of([] { CHECK(takes_tcp(Linked(apart), "cannot load UCX")); });
  CHECK(log.find("none-such") != std::string::npos);
  CHECK_FALSE(is_loaded());
}

TEST_CASE("UCX starts with the runtime, and leaves the process as it was") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  const auto handlers = [] {
    std::vector<void (*)(int)> all;
    for (int number = 1; number < 32; ++number) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const auto before = handlers();
  const auto code_of_munmap = [] {
    return std::string(static_cast<const char*>(dlsym(RTLD_DEFAULT, "munmap")), 16);
  };
  const std::string unpatched = code_of_munmap();
  const Linked peers;
  CHECK(is_loaded());
  const Data data = noise(5 * mib, 1);
  const pl::Buffer y = peers.b.allocate(data.size());
  peers.a.send(1, upload(peers.a, data), by_ucx);
  CHECK(peers.b.receive(1, y, from_a).get().route == pl::Route::ucx);
  CHECK(holds(y, data));
  CHECK((handlers() == before));
  CHECK((code_of_munmap() == unpatched));
  CHECK(std::getenv("UCX_MEM_EVENTS") == nullptr);

  // The second of these options lets another user of UCX have its hooks, and so its caches.
  void* const library = dlopen("libucm.so.0", RTLD_NOW | RTLD_NOLOAD);
  REQUIRE(library != nullptr);
  const auto* const options = static_cast<const int*>(dlsym(library, "ucm_global_opts"));
  CHECK(options[1] == 1);
}

TEST_CASE("eager bytes are dropped for a receive that insists on ucx") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  const Linked peers(apart);
  // In all, they are more than a receiver would keep.
  for (std::uint64_t round = 0; round < 100; ++round) {
    const Data data = noise(64 << 10, round);
    const pl::Buffer y = peers.b.allocate(data.size());
    const pl::Transfer sent = peers.a.send(1, upload(peers.a, data), to_b);
    if (round % 4 != 0) peers.one.send_message(1, {}, {"b"}).get();
    peers.b.receive(1, y, {.peer = "a", .route = pl::Route::ucx}).get();
    REQUIRE((sent.get().route == pl::Route::ucx && holds(y, data)));
  }
  CHECK(arrives(peers.one, "a", peers.two, "b", 64 << 10));
}

TEST_CASE("with TLS, no data takes UCX") {
  const Setting quiet("PEERLANE_LOG", "off");
  const Setting rdma("PEERLANE_RDMA", "1");
  const Linked peers([](pl::RuntimeOptions& options) {
    options.tls.emplace();
    apart(options);
  });
  CHECK(takes_tcp(peers, "TLS"));
  CHECK_FAILS(post(peers, by_ucx).get(), unavailable, "ucx", "TLS");
}

TEST_CASE("an adapter on one end only leaves the sockets") {
  const Setting restored("PEERLANE_RDMA", "1");
  const Linked peers([](pl::RuntimeOptions& options) {
    apart(options);
    if (options.name == "b") setenv("PEERLANE_RDMA", "0", 1);
  });
  CHECK(takes_tcp(peers, "no active RDMA adapter"));
}

TEST_CASE("a UCX without RDMA leaves the sockets, and never takes its own TCP") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  const Setting rdma("PEERLANE_RDMA", "1");
  const Setting for_others("UCX_TLS", "tcp");
  const Setting no_adapter("UCX_NET_DEVICES", "lo");
  const Setting restored("PEERLANE_UCX_TLS", "posix");
  const std::string log = stderr_of([] {
    const Linked peers([](pl::RuntimeOptions& options) {
      apart(options);
      if (options.name == "b") unsetenv("PEERLANE_UCX_TLS");
    });
    CHECK(takes_tcp(peers, "cannot use its RDMA adapter"));
    CHECK_FAILS(post(peers, by_ucx).get(), unavailable, "cannot use its RDMA adapter");
  });
  CHECK(log.find("no usable transports") != std::string::npos);
  CHECK(log.find("ucx_info") != std::string::npos);
}

// For tools/check-rdma. The process lives on past the timeouts of the links that it has given up.
TEST_CASE("a fabric that carries nothing leaves the sockets" * doctest::skip()) {
  const Linked peers(apart);
  for (const auto end = std::chrono::steady_clock::now() + 50s;
       std::chrono::steady_clock::now() < end; std::this_thread::sleep_for(500ms))
    REQUIRE(takes_tcp(peers, "share a fabric"));
}

// For tools/check-rdma too, which has two adapters on the ends of a virtual cable.
TEST_CASE("a fabric that is cut fails what it carries, and is used again" * doctest::skip()) {
  const auto set_cut = [](bool is_cut) {
    const std::string command =
        fmt::format("tc qdisc {} dev veth1 root blackhole", is_cut ? "add" : "del");
    REQUIRE(std::system(command.c_str()) == 0);  // NOLINT(cert-env33-c)
  };
  REQUIRE(std::filesystem::exists("/sys/class/infiniband/rxe2"));
  const Setting restored("UCX_NET_DEVICES", "");
  const Linked peers([](pl::RuntimeOptions& options) {
    apart(options);
    setenv("UCX_NET_DEVICES", options.name == "a" ? "rxe1:1" : "rxe2:1", 1);
  });
  REQUIRE(arrives(peers.one, "a", peers.two, "b", mib, pl::Route::ucx));
  set_cut(true);

  const pl::Buffer x = upload(peers.a, noise(4 * mib, 1));
  const pl::Buffer y = upload(peers.b, repeated(x.size(), 0));
  peers.a.send(1, x, to_b);
  const pl::Transfer hurried = peers.b.receive(1, y, {.peer = "a", .timeout = 1s});
  REQUIRE(hurried.wait_for(5s));
  CHECK_FAILS(hurried.get(), timeout);
  set_cut(false);
  REQUIRE(arrives(peers.one, "a", peers.two, "b", mib, pl::Route::ucx));
  y.clear_failure();
  CHECK(holds(y, repeated(y.size(), 0)));  // The adapter has not tried its read again.

  set_cut(true);
  peers.a.send(1, x, {.peer = "b"});
  CHECK_FAILS(peers.b.receive(1, y, {.peer = "a", .timeout = 40s}).get(), unavailable, "UCX");
  CHECK(takes_tcp(peers, "share a fabric"));
  set_cut(false);
  CHECK(eventually([&] { return post(peers, to_b).get().route == pl::Route::ucx; }));
}

}  // namespace
}  // namespace test::ucx
