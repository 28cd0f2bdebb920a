// Two runtimes that map each other's memory, on machines and drivers that get in the way.
#include <future>

#include "base/failure.hpp"
#include "base/files.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/application.hpp"
#include "tests/support/application_contexts.hpp"
#include "tests/support/kernels.hpp"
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

  TEST_CASE("a load that begins between any two calls for a half and its wait ends, as they do") {
    simulate({.loads_block_others = true});
    const Neighbours peers;
    const app::Context context(0);
    const app::Kernel stall(context, kernel_text, "stall");
    const app::Code code = app::build(0, kernel_text, "add");
    const app::Handle busy = app::make_stream();
    const pl::Buffer flags = peers.a.allocate(8, {.pinned = true});
    const std::atomic_ref go_on(*static_cast<unsigned*>(flags.address()));
    const pl::Buffer own = peers.a.allocate(100 * kib);
    const pl::Buffer theirs = peers.b.allocate(own.size());
    for (unsigned bits = 0; bits < 8; ++bits) {
      const bool sends = (bits & 1) != 0;
      const bool is_late = (bits & 2) != 0;
      const auto post_partner = [&] {
        return sends ? peers.b.receive(1, theirs, {.peer = "a"})
                     : peers.b.send(1, theirs, {.peer = "a"});
      };
      bool is_hit = true;
      for (std::uint64_t skip = 0; is_hit; ++skip) {
        CAPTURE(bits);
        CAPTURE(skip);
        const Data data = noise(own.size(), skip + 100 * bits);
        (sends ? peers.a.write(own, data) : peers.b.write(theirs, data)).get();
        pl::Transfer partner = is_late ? post_partner() : pl::Transfer();
        peers.two.send_message(0, {}, {.peer = "a"});
        peers.one.receive_message(0, {.peer = "b"}).get();
        go_on = 0;
        stall.launch(busy.get(), 1, flags.address(), flags.address(), 0U, std::size_t{0});
        // No kernel of peerlane's runs in a green context's stream.
        std::optional<app::GreenContext> green;
        if ((bits & 4) != 0) green.emplace(0);
        const app::Handle waiting = app::make_stream();

        std::promise<void> begin;
        std::future<void> load = std::async(std::launch::async, [&] {
          const app::Context same(0);
          begin.get_future().wait();
          app::load(code);
        });
        const auto start_load = [&] {
          begin.set_value();
          std::this_thread::sleep_for(2ms);
          go_on = 1;
        };
        sim::interrupt_call(skip, start_load);
        const pl::TransferOptions options{.stream = busy.get(), .peer = "b"};
        const pl::Transfer half =
            sends ? peers.a.send(1, own, options) : peers.a.receive(1, own, options);
        half.enqueue_wait(waiting.get());
        if (is_hit = !sim::cancel_interruption(); !is_hit) start_load();

        std::future<bool> held = std::async(std::launch::async, [&] {
          const app::Context same(0);
          app::synchronise(waiting.get());
          return half.wait_for(0s);
        });
        if (!is_late) {
          CHECK(held.wait_for(2ms) == std::future_status::timeout);
          partner = post_partner();
        }
        CHECK(held.get());
        load.get();
        partner.get();
        CHECK(holds(sends ? theirs : own, data));
      }
    }
  }

  TEST_CASE("a step that is refused after a waiter has taken its copy holds up no later one") {
    simulate({});
    const Neighbours peers;
    const app::Context context(0);
    const pl::Buffer x = upload(peers.a, noise(100 * kib, 1));
    const pl::Buffer y = peers.b.allocate(x.size());
    std::ignore = peers.carry(x, y);
    const app::Handle waiting = app::make_stream();
    const auto send_late = [&](const std::function<void()>& before) {
      const pl::Transfer got = peers.b.receive(1, y, {.peer = "a"});
      peers.two.send_message(0, {}, {.peer = "a"});
      peers.one.receive_message(0, {.peer = "b"}).get();
      before();
      peers.a.send(1, x, {.peer = "b"});
      return got.wait_for(test_timeout);
    };
    const auto refuse_late = [] {
      std::this_thread::sleep_for(20ms);
      sim::fail_calls("cuLaunchKernel", 0, 701);
    };
    bool is_hit = true;
    for (std::uint64_t skip = 0; is_hit; ++skip) {
      CAPTURE(skip);
      const pl::Transfer lonely = peers.a.receive(2, peers.a.allocate(4), {.peer = "b"});
      lonely.enqueue_wait(waiting.get());
      CHECK(send_late([&] { sim::interrupt_call(skip, refuse_late); }));
      is_hit = !sim::cancel_interruption();
      sim::mend();
      CHECK(lonely.cancel());
      app::synchronise(waiting.get());
      REQUIRE(send_late([] {}));
    }
  }

  TEST_CASE("steps go on after the driver has refused more of them than a lane holds") {
    simulate({});
    const Neighbours peers;
    const pl::Buffer x = upload(peers.a, noise(100 * kib, 1));
    const pl::Buffer y = peers.b.allocate(x.size());
    std::ignore = peers.carry(x, y);
    sim::fail_calls("cuLaunchKernel", 0, 701, ~std::uint64_t{0});
    for (int i = 0; i < 500; ++i) {
      const pl::Failure failure = pl::attempt([&] { std::ignore = peers.carry(x, y); });
      REQUIRE((failure && failure->code() != pl::Errc::timeout));
    }
    sim::mend();
    std::ignore = peers.carry(x, y);
    CHECK(holds(y, download(x)));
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
