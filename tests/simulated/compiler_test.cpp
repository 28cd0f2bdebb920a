// Compilers and drivers of different ages.
#include "base/files.hpp"
#include "tests/simulated/setup.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

TEST_SUITE_BEGIN("driver");

TEST_CASE("another architecture or compiler version misses the cache") {
  const pl::ScratchDirectory scratch;
  const auto hits = [&](const sim::Config& machine) {
    simulate(machine);
    const pl::Runtime rt({.devices = {"cuda:0"}, .cache_dir = scratch.path("")});
    compile(rt.device(0), "add");
    return rt.stats().compiles == 0;
  };
  for (const sim::Config& machine :
       {sim::Config{}, sim::Config{.architectures = {80}}, sim::Config{.nvrtc_lead = 10}}) {
    CHECK_FALSE(hits(machine));
    CHECK(hits(machine));
  }
}

TEST_CASE("a newer NVRTC gives machine code, and past a major version the error names both") {
  const auto run = [] {
    const pl::Runtime rt({.devices = {"cuda:0"}, .cache_dir = ""});
    const pl::Buffer x = upload(rt.device(0), std::vector{1U});
    rt.device(0).launch(compile(rt.device(0), "add"), {}, x, 1U, std::size_t{1});
    return download<unsigned>(x);
  };
  simulate({.nvrtc_lead = 20});
  CHECK(run() == std::vector{2U});
  simulate({.nvrtc_lead = 1000});
  CHECK_FAILS(run(), unavailable, "NVRTC 1", "the driver, of CUDA 1");
}

TEST_CASE("kernels unload safely after the driver has shut down") {
  constexpr int deinitialized = 4;
  bool called = false;
  auto pair = std::make_unique<Pair>();
  pl::Kernel kernel = pair->a.compile({.source = kernel_text,
                                       .entry = "add",
                                       .hooks = {.before_unload = [&](void*) { called = true; }}});
  pair.reset();
  sim::fail_calls("cuCtxPushCurrent", 0, deinitialized, ~std::uint64_t{0});
  kernel = {};
  CHECK(sim::failed_call() == "cuCtxPushCurrent");
  CHECK_FALSE(called);
  CHECK(sim::live_objects() == 0);
}

TEST_SUITE_END();

}  // namespace
