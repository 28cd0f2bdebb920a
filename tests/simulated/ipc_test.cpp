// Two runtimes that map each other's memory, on machines and drivers that get in the way.
#include "base/failure.hpp"
#include "base/files.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/rig.hpp"

namespace test::simulated_ipc {
namespace {

struct Neighbours {
  explicit Neighbours(const std::vector<std::string>& senders = {"cuda:0"}, bool connects = true)
      : one({.devices = senders, .name = "a", .listen = "unix:" + scratch.path("a")}) {
    one.add_peer("b");
    if (connects) connect();
  }

  void connect() const { two.add_peer("a", one.address()); }

  /// Throws what the receive fails with.
  [[nodiscard]] pl::Report carry(const pl::Buffer& x, const pl::Buffer& y) const {
    const pl::Transfer sent = x.device().send(1, x, {.peer = "b", .timeout = test_timeout});
    const pl::Transfer got = b.receive(1, y, {.peer = "a", .timeout = test_timeout});
    sent.wait_for(pl::forever);
    return got.get();
  }

  [[nodiscard]] std::string reason_for_whole_arrival() const {
    const Data data = noise(300'000, 1);
    const pl::Buffer y = b.allocate(data.size());
    const pl::Report report = carry(upload(a, data), y);
    CHECK(holds(y, data));
    return std::string(to_string(report.route)) + ": " + report.reason;
  }

  pl::ScratchDirectory scratch;
  pl::Runtime one;
  pl::Runtime two{{.devices = {"cuda:1"}, .name = "b"}};
  pl::Device a = one.device(0);
  pl::Device b = two.device(0);
};

TEST_SUITE("driver") {
  TEST_CASE(
      "a pull between GPUs needs peer access that has passed a probe, and a driver that exports") {
    const std::vector<std::pair<sim::Config, std::string>> machines{
        {{}, "ipc: the receiver maps the source, by peer access"},
        {{.without_peer_access = {{0, 1}}}, "ipc: the receiver maps the source, by peer access"},
        {{.without_peer_access = {{1, 0}}},
         "ipc: through shared pinned memory, because the GPUs have no"},
        {{.lying = {{1, 0}}}, "ipc: through shared pinned memory, because a probe"},
        {{.lying = {{1, 0}}, .copies_bypass_peer_access = true},
         "ipc: through shared pinned memory, because a probe"},
        {{.exports = false}, "ipc: through shared pinned memory, because one side cannot map"}};
    const Setting quiet("PEERLANE_LOG", "off");
    for (const auto& [machine, start] : machines) {
      simulate(machine);
      CHECK(Neighbours().reason_for_whole_arrival().substr(0, start.size()) == start);
    }
  }

  TEST_CASE("a pull whose probe hangs goes through the host, and both runtimes close") {
    simulate({.lying = {{1, 0}}, .lies_hang = true});
    const Setting quiet("PEERLANE_LOG", "off");
    CHECK(Neighbours().reason_for_whole_arrival().starts_with("ipc: through shared pinned"));
    sim::end_hangs();
    CHECK(eventually([] { return !pl::attempt([] { pl::Runtime({.devices = {"cuda:1"}}); }); }));
    CHECK(sim::live_objects() == 0);
  }

  TEST_CASE("memory that peers can map is still reached by the runtime's other GPUs") {
    simulate({.gpus = 3});
    const Neighbours peers({"cuda:0", "cuda:2"});
    const pl::Buffer x = upload(peers.one.device(1), noise(mib, 1));
    const pl::Buffer y = peers.a.allocate(mib);
    CHECK(peers.one.copy(x, peers.a.wrap(y.address(), mib)).get().route == pl::Route::direct);
    CHECK(holds(y, noise(mib, 1)));
  }

  TEST_CASE("a relay is larger between processes on one GPU, if there is room") {
    const Setting quiet("PEERLANE_LOG", "off");
    for (const auto& [gpu, memory, relay] :
         {std::tuple{0, 512U, 32U}, {1, 1024U, 256U}, {1, 100U, 32U}}) {
      simulate({.memory_bytes = memory * mib});
      const Neighbours peers({"cuda:" + std::to_string(gpu)}, false);
      const pl::Buffer x = peers.a.allocate(noise(mib, 1), {.pinned = true});
      const pl::Buffer y = peers.b.allocate(mib);
      // A send that is posted before the connection gets no stage.
      const pl::Transfer sent = peers.a.send(1, x, {.peer = "b"});
      peers.connect();
      CHECK(peers.b.receive(1, y, {.peer = "a"}).get().route == pl::Route::ipc);
      CHECK(holds(y, noise(mib, 1)));
      CHECK(sim::bytes_in_use(gpu) / (32 * mib) == 2 * relay / 32);  // Its mapping counts too.
    }
  }

  TEST_CASE("a pool that gets no memory for peers says so, once") {
    const Setting level("PEERLANE_LOG", "warning");
    const pl::Runtime rt({.devices = {"cuda:0"}, .name = "a"});
    sim::fail_calls("cuMemSetAccess", 0, 999, 2);
    const std::string log = stderr_of([&] {
      const std::array kept{rt.device(0).allocate(4 * mib), rt.device(0).allocate(4 * mib)};
    });
    CHECK(log.find("cuMemSetAccess") != std::string::npos);
    CHECK(std::count(log.begin(), log.end(), '\n') == 1);
  }

  TEST_CASE("memory that a peer has mapped comes free for the next allocation") {
    simulate({.memory_bytes = 64 * mib});
    const Neighbours peers;
    const pl::Buffer y = peers.b.allocate(4);
    for (std::uint64_t size = 20; size < 30; size += 2)
      CHECK(peers.carry(peers.a.allocate(size * mib).slice(0, 4), y).route == pl::Route::ipc);
    CHECK_NOTHROW(peers.a.allocate(56 * mib));
  }

  TEST_CASE("whichever step of sharing the driver refuses, the bytes arrive or both halves fail") {
    const Setting quiet("PEERLANE_LOG", "off");
    for (const char* call : {"cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess",
                             "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle",
                             "cuMemcpyDtoDAsync", "cuLaunchKernel", "cuStreamWaitValue32"}) {
      for (std::uint64_t skip = 0;; ++skip) {
        CAPTURE(std::string(call));
        CAPTURE(skip);
        simulate({});
        const Neighbours peers;
        const Data data = noise(300'000, skip);
        const pl::Buffer y = peers.b.allocate(data.size());
        sim::fail_calls(call, skip, 999);
        const pl::Buffer x = upload(peers.a, data);
        if (!mismatch([&] { (void)peers.carry(x, y); }, pl::Errc::unavailable).empty())
          CHECK(holds(y, data));
        if (sim::failed_call().empty()) break;
        CHECK_FALSE(peers.reason_for_whole_arrival().empty());
      }
    }
  }

  TEST_CASE_FIXTURE(Neighbours, "a send whose first copy is refused ends once, with its last") {
    const pl::Buffer x = upload(a, noise(4 * mib, 1));
    const pl::TransferOptions options{.peer = "b", .route = pl::Route::tcp};
    a.send(1, x, options);
    b.receive(1, b.allocate(x.size()), {.peer = "a", .route = pl::Route::tcp}).get();
    a.sync();
    for (int i = 0; i < 3; ++i) {
      sim::fail_calls("cuLaunchKernel", 0, 701, 1);
      CHECK_THROWS_AS(a.send(2, x, options).get(), pl::Error);
    }
    CHECK(one.pending().empty());
    CHECK(one.stats().failed == 3);
  }
}

}  // namespace
}  // namespace test::simulated_ipc
