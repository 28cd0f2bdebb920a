// What a runtime costs when it has worked and now rests: memory over a million transfers, and
// processor time with nothing to do.

#include <ctime>

#include <thread>

#include "tools/bench/cases.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

constexpr std::uint64_t idle_bytes = 4096;
constexpr std::uint64_t idle_slots = 1000;
constexpr unsigned rounds = 1000;

/// Of one core, by the whole process.
double idle_cpu_percent() {
  using namespace std::chrono_literals;
  std::this_thread::sleep_for(100ms);
  const std::clock_t before = std::clock();
  const Clock::duration rest = time_of([] { std::this_thread::sleep_for(2s); });
  return 100.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / seconds(rest);
}

}  // namespace

void run_idle(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  Payload payload(setup, kernels, idle_bytes, idle_slots);
  Result result = payload.result("idle");
  repeat(setup.time_per_row, {&result}, [&] {
    payload.burst(result);
    payload.burst(result, payload.baseline());
  });

  const double before = resident_bytes();
  for (unsigned round = 0; round < rounds; ++round) payload.burst(result);
  result.figures["resident_bytes"] = before;
  result.figures["resident_growth_bytes"] = resident_bytes() - before;
  result.figures["idle_cpu_percent"] = idle_cpu_percent();
  setup.report(result);
}

}  // namespace peerlane::bench
