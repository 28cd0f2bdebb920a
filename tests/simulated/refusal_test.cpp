// A driver that refuses calls.
#include <cstdio>

#include "api/handles.hpp"
#include "runtime/local_service.hpp"
#include "runtime/rank_calls.hpp"
#include "tests/faults/workload.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/capturer.hpp"

namespace {

using namespace test;

TEST_SUITE_BEGIN("driver");

constexpr int unknown_error = 999;
constexpr int no_memory = 2;

/// It may throw, but must never give wrong bytes.
void run_workload() {
  const Pair pair({.staging_bytes = 8 * kib});
  const std::size_t n = 3000;
  const pl::Kernel add = compile(pair.a, "add");
  const pl::Buffer x = upload(pair.a, std::vector(n, 1U));
  const pl::Buffer y = pair.b.allocate(x.size());
  const pl::Buffer alias = pair.b.wrap(y.address(), y.size());
  pair.a.launch(add, {.stream = nullptr}, x, 1U, n);
  pair.rt.copy(x, y);
  pair.b.launch(add, {}, alias, 1U, n);
  pair.a.fill(x, 0x0000000100000002);
  pair.rt.copy(y, x, {.route = pl::Route::staged}).wait_on(nullptr);
  const auto add_twice = [&] {
    for (const unsigned value : {1U, 0U}) pair.a.launch(add, {}, x, value, n);
  };
  pair.rt.record(add_twice).run();
  CHECK(download<unsigned>(x) == std::vector(n, 4U));
}

TEST_CASE("whichever call fails, the result is an error or the right bytes, and nothing leaks") {
  const Setting quiet("PEERLANE_LOG", "off");
  run_workload();
  for (const int error : {unknown_error, no_memory}) {
    int errors = 0;
    int survived = 0;
    // Polls vary in number, so it ends once several runs in a row were too short for the failure.
    for (std::uint64_t call = 0, misses = 0; misses < 3 && call < 400; ++call) {
      simulate({});
      sim::fail_calls("", call, error);
      try {
        run_workload();
        survived += sim::failed_call().empty() ? 0 : 1;
      } catch (const pl::Error& failure) {
        ++errors;
        CHECK_MESSAGE(failure.code() != pl::Errc::device_lost, sim::failed_call());
      }
      misses = sim::failed_call().empty() ? misses + 1 : 0;
      REQUIRE_MESSAGE(sim::live_objects() == 0, sim::failed_call());
    }
    CHECK(errors > 50);
    CHECK(survived > 20);
  }
}

/// Fails `count` calls of that name, from each in turn. Returns how many there were.
std::uint64_t fail_each(const char* name, int error, std::uint64_t count,
                        const std::function<Codes(const Mend&)>& work) {
  const Setting quiet("PEERLANE_LOG", "off");
  std::uint64_t skip = 0;
  for (int misses = 0; misses < 3; skip += static_cast<std::uint64_t>(10 / scaled(10))) {
    simulate({});
    sim::fail_calls(name, skip, error, count);
    const Codes codes = work(sim::mend);
    const std::string call = sim::failed_call();
    INFO(call, " after ", skip);
    for (const pl::Errc code : codes) {
      CAPTURE(code);
      CHECK((code == (error == no_memory ? pl::Errc::out_of_memory : pl::Errc::unavailable) ||
             code == pl::Errc::dependency_failed || code == pl::Errc::peer_lost));
    }
    REQUIRE(sim::live_objects() == 0);
    misses = call.empty() ? misses + 1 : 0;
  }
  return skip - 3;
}

std::vector<std::function<Codes(const Mend&)>> workloads() {
  return {[](const Mend& mend) { return work_within(rig().devices, mend); },
          [](const Mend& mend) { return work_with_peer({rig().devices}, mend); },
          [](const Mend& mend) {
            return work_with_peer({rig().devices, true}, mend);
          }};
}

TEST_CASE("whichever call fails, views and peers get an error or the right bytes, and recover") {
  for (const auto& work : workloads()) {
    const std::uint64_t calls = fail_each("", unknown_error, 1, work);
    std::printf("%lu calls failed in turn\n", calls);
    CHECK(calls > 100);
  }
}

TEST_CASE("whichever allocation fails, alone or with all after it, they do the same") {
  std::uint64_t calls = 0;
  for (const auto& work : workloads()) {
    for (const char* name : {"cuMemAlloc", "cuMemHostAlloc", "cuMemCreate"}) {
      calls += fail_each(name, no_memory, 1, work);
      fail_each(name, no_memory, ~std::uint64_t{0}, work);
    }
  }
  std::printf("%lu allocations failed in turn\n", calls);
  CHECK(calls > 30);
}

TEST_CASE("order holds without events") {
  const Pair pair;
  const std::size_t n = 100'000;
  const pl::Kernel add = compile(pair.a, "add");
  const pl::Buffer x = upload(pair.a, std::vector(n, 0U));
  const pl::Buffer y = pair.b.allocate(x.size());
  for (const char* call : {"cuEventRecord", "cuStreamWaitEvent", "cuEventQuery"}) {
    sim::fail_calls(call, 0, unknown_error, ~std::uint64_t{0});
    for (int i = 0; i < 50; ++i) {
      pair.a.launch(add, {}, x, 1U, n);
      pair.rt.copy(x, y);
      pair.b.launch(add, {}, y, 1U, n);
      pair.rt.copy(y, x);
    }
    pair.a.sync();
    CHECK(sim::failed_call() == call);
  }
  CHECK(download<unsigned>(x) == std::vector(n, 300U));
}

TEST_CASE("a refused launch fails what is queued behind it, and keeps the order around it") {
  const Pair pair;
  Latch latch(pair.b);
  const pl::Kernel add = compile(pair.a, "add");
  const pl::Buffer y = upload(pair.b, std::vector{1U});
  const pl::Buffer x = pair.a.allocate(4);
  latch.stall(y, 1);
  pair.rt.copy(y, x);
  sim::fail_calls("cuLaunchKernel", 0, unknown_error);
  const pl::Future<void> refused = pair.a.launch(add, {}, x, 10U, std::size_t{1});
  const pl::Future<void> skipped = pair.a.launch(add, {}, x, 100U, std::size_t{1});
  x.clear_failure();
  const pl::Future<pl::Bytes> excused = pair.a.read(x);
  CHECK_FALSE(excused.wait_for(a_while));
  latch.open();
  CHECK_FAILS(refused.get(), unavailable, "launch of add", "cuLaunchKernel");
  CHECK_FAILS(skipped.get(), dependency_failed, "cuLaunchKernel");
  CHECK(excused.get().as<unsigned>()[0] == 2);
}

TEST_CASE("a backlog goes through a graph, and one by one if the driver refuses that") {
  for (const std::string call : {"none", "cuGraphCreate", "cuGraphInstantiateWithFlags",
                                 "cuGraphExecKernelNodeSetParams", "cuGraphLaunch"}) {
    simulate({});
    const Pair pair;
    const pl::Kernel add = compile(pair.a, "add");
    const pl::Buffer x = pair.a.allocate(4);
    pair.a.receive(1, x);
    for (unsigned i = 0; i < 2000; ++i) pair.a.launch(add, {}, x, i, std::size_t{1});
    sim::fail_calls(call, 0, unknown_error, 3);
    pair.b.send(1, upload(pair.b, std::vector{7U}));
    CHECK(download<unsigned>(x) == std::vector{7U + 1999 * 1000});
    CHECK(sim::failed_call() == (call == "none" ? "" : call));
    CHECK(sim::call_count("cuGraphLaunch") > 3);
  }
}

TEST_CASE("rows go one by one if the driver refuses their pitch") {
  const Pair pair({.copy_sms = 0});
  const pl::Buffer view = pair.a.allocate(100).strided({9, 3}, {11, 1}, 1);
  sim::fail_calls("cuMemcpy3DAsync", 0, 1, 2);
  pair.a.write(view, noise(27, 1));
  CHECK(holds(view, noise(27, 1)));
  CHECK(sim::failed_call() == "cuMemcpy3DAsync");
  CHECK(holds(view, noise(27, 1)));
}

TEST_CASE("a batch is behind one fence, and reuse of memory calls no driver") {
  const Pair pair;
  const pl::Buffer x = pair.a.allocate(1000);
  std::vector<pl::Buffer> parts;
  for (std::uint64_t i = 0; i < 100; ++i) parts.push_back(x.slice(i * 10, 5));
  const std::uint64_t fences = sim::call_count("cuEventRecord");
  CHECK(pair.a.read(parts).get().size() == 100);
  CHECK(sim::call_count("cuEventRecord") == fences + 1);
  const std::uint64_t pushes = sim::call_count("cuCtxPushCurrent");
  for (int i = 0; i < 100; ++i) CHECK(pair.a.allocate(mib).size() == mib);
  CHECK(sim::call_count("cuCtxPushCurrent") == pushes);
}

TEST_CASE("a staged transfer that fails half way fails both halves, and frees its slots") {
  const Pair pair({.staging_bytes = 16 * kib});
  const Data data = noise(100 * kib, 1);
  const pl::Buffer x = upload(pair.a, data);
  const pl::Buffer y = pair.b.allocate(x.size());
  pair.a.sync();
  for (const char* call : {"cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"}) {
    sim::fail_calls(call, 10, unknown_error);
    const pl::Transfer sent = pair.a.send(1, x, {.route = pl::Route::staged});
    CHECK_FAILS(pair.b.receive(1, y).get(), unavailable, call);
    CHECK_FAILS(sent.get(), unavailable, call);
    CHECK_FAILS(pair.b.read(y).get(), dependency_failed);
  }
  pair.rt.copy(x, y, {.route = pl::Route::staged});
  CHECK(holds(y, data));
}

TEST_CASE("a read whose call begins just before a replay fails does not get that replay's bytes") {
  simulate({});
  const Setting quiet("PEERLANE_LOG", "off");
  const pl::Runtime rt({.devices = {"cuda:0"}});
  const Capturer one(rt.device(0));
  const pl::Buffer x = one.device.allocate(4);
  const Captured graph =
      one.capture([&] { one.device.receive(1, x, one.with("", 50ms)).wait_on(one.stream); });
  sim::interrupt_call(0, [&] { one.replay(graph), one.synchronise(); });
  CHECK_FAILS(std::ignore = one.read(x), dependency_failed, "a CUDA graph that failed");
}

TEST_CASE("a replay after its group has ended in order is a fault, and after an abort is not") {
  const Setting quiet("PEERLANE_LOG", "off");
  for (const bool aborts : {true, false}) {
    simulate({});
    const pl::Runtime rt({.devices = {"cuda:0"}});
    const Capturer one(rt.device(0));
    const Captured graph =
        one.capture([&] { one.device.send(1, one.device.allocate(4), one.with()); });
    dynamic_cast<pl::runtime::Hosting&>(pl::detail::Handles::service(rt))
        .ranks()
        .abandon({0, 2}, "", pl::make_failure(pl::Errc::cancelled, "it has ended"), aborts);
    one.replay(graph);
    CHECK(!pl::attempt([&] { one.synchronise(); }) == aborts);
  }
}

TEST_SUITE_END();

}  // namespace
