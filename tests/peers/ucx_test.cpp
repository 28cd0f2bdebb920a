// When UCX is taken, and what becomes of it when it does not work.
#include <dlfcn.h>

#include <csignal>

#include "net/fabric.hpp"
#include "tests/peers/support.hpp"

namespace test::ucx {
namespace {

const pl::TransferOptions by_ucx{.peer = "b", .timeout = test_timeout, .route = pl::Route::ucx};

pl::Transfer post(const Linked& peers, const pl::TransferOptions& options) {
  peers.a.send(1, upload(peers.a, noise(100, 1)), options);
  return peers.b.receive(1, peers.b.allocate(100), from_a);
}

TEST_CASE_FIXTURE(Linked, "UCX is loaded on request, and leaves the process as it was") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  REQUIRE(arrives(one, "a", two, "b"));
  CHECK(pl::read_file("/proc/self/maps").find("libucp") == std::string::npos);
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
  const Data data = noise(5 * mib, 1);
  const pl::Buffer y = b.allocate(data.size());
  a.send(1, upload(a, data), by_ucx);
  CHECK(b.receive(1, y, from_a).get().route == pl::Route::ucx);
  CHECK(holds(y, data));
  CHECK((handlers() == before));
  CHECK((code_of_munmap() == unpatched));
  CHECK(std::getenv("UCX_MEM_EVENTS") == nullptr);
}

TEST_CASE("with TLS, no data takes UCX") {
  const Setting rdma("PEERLANE_RDMA", "1");
  const Linked peers([](pl::RuntimeOptions& options) {
    options.tls.emplace();
    options.limits.ipc_mappings = 0;
  });
  CHECK(post(peers, to_b).get().route == pl::Route::tcp);
  CHECK_FAILS(post(peers, by_ucx).get(), unavailable, "ucx", "TLS");
}

TEST_CASE("RDMA on one end only, or a UCX that does not start, leaves the sockets") {
  if (!pl::net::Fabric::is_built()) return missing("this build has no UCX");
  for (const bool both : {false, true}) {
    const Setting restored("PEERLANE_RDMA", "1");
    const Setting broken("UCX_TLS", "none-such");
    const Linked peers([&](pl::RuntimeOptions& options) {
      options.limits.ipc_mappings = 0;
      if (options.name == "b" && !both) setenv("PEERLANE_RDMA", "0", 1);
    });
    pl::Report report;
    const std::string log = stderr_of([&] { report = post(peers, to_b).get(); });
    CHECK(report.route == pl::Route::tcp);
    CHECK((report.reason.find("UCX") != std::string::npos) == both);
    CHECK((log.find("ucp_init") != std::string::npos) == both);
    CHECK_FAILS(post(peers, by_ucx).get(), unavailable, "UCX does not work");
  }
}

}  // namespace
}  // namespace test::ucx
