// What a runtime costs when it has worked and now rests: memory over a million transfers, and
// processor time with nothing to do.
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <thread>

#include "tools/bench/cases.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

constexpr std::uint64_t bytes = 4096;
constexpr std::uint64_t slots = 1000;
constexpr unsigned rounds = 1000;

double resident_bytes() {
  double total = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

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
  Payload payload(setup, kernels, bytes, slots);
  CopyBaseline& baseline = payload.baseline();
  Result result{.name = "idle",
                .bytes = bytes,
                .route = std::string(to_string(payload.route())),
                .baseline = baseline.name()};

  const auto own_round = [&] {
    result.own.add(time_of([&] {
                     for (std::uint64_t slot = 0; slot < slots; ++slot) (void)payload.post(slot);
                     setup.to().sync();
                   }),
                   slots);
  };
  const auto bare_round = [&] {
    baseline.prepare();
    result.bare.add(time_of([&] {
                      for (std::uint64_t slot = 0; slot < slots; ++slot)
                        baseline.copy(payload.offset(slot), bytes);
                      baseline.wait();
                    }),
                    slots);
    baseline.deliver(0, slots * bytes);
  };
  repeat(setup.time_per_row, {&result},
         [&] { result.wrong_bytes += payload.checked(own_round) + payload.checked(bare_round); });

  const double before = resident_bytes();
  for (unsigned round = 0; round < rounds; ++round)
    result.wrong_bytes += payload.checked(own_round);
  result.figures["resident_bytes"] = before;
  result.figures["resident_growth_bytes"] = resident_bytes() - before;
  result.figures["idle_cpu_percent"] = idle_cpu_percent();
  setup.report(result);
}

}  // namespace peerlane::bench
