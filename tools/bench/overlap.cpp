// The time of kernels that fill the sending device, with transfers under way and without.
#include <algorithm>

#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

const KernelSource churn{.source = R"(
  __global__ void churn(unsigned* x, unsigned rounds) {
    unsigned value = x[blockIdx.x * blockDim.x + threadIdx.x];
    for (unsigned i = 0; i < rounds; ++i) value = (value ^ value >> 13) * 0x9e3779b1u + i;
    x[blockIdx.x * blockDim.x + threadIdx.x] = value;
  })",
                         .entry = "churn"};

constexpr std::uint64_t row = 256;

}  // namespace

void run_overlap(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  const Device device = setup.from();
  const Kernel kernel = device.compile(churn);
  const std::uint64_t processors = device.info().multiprocessors;
  const std::uint64_t threads = processors * 256 * std::min<std::uint64_t>(processors, 128);
  const Buffer state = device.allocate(4 * threads);
  const auto start_kernels = [&] {
    const Profile profile = device.start_profile();
    for (int i = 0; i < 4; ++i) device.launch(kernel, elementwise(threads), state, 2000U);
    return profile.end();
  };

  for (const std::uint64_t bytes : setup.sizes) {
    for (const bool scattered : {false, true}) {
      const std::uint64_t rows = std::max<std::uint64_t>(bytes / row, 2);
      const std::uint64_t pitch = scattered ? 2 * row : row;
      Slots slots(setup, kernels, row, pitch, rows);
      const Buffer from = slots.source().strided({rows}, {static_cast<std::int64_t>(pitch)}, row);
      const Buffer to = slots.target().strided({rows}, {static_cast<std::int64_t>(pitch)}, row);
      Result result{.name = scattered ? "overlap_rows" : "overlap",
                    .baseline = "the kernels alone"};
      Samples each_transfer;
      Report report;
      repeat(setup.time_per_row, {&result}, [&] {
        result.bare.add(start_kernels().get());
        result.wrong_bytes += slots.checked([&] {
          const auto time = start_kernels();
          do {
            each_transfer.add(time_of([&] { report = slots.move(from, to); }));
          } while (!time.wait_for(Clock::duration::zero()));
          result.own.add(time.get());
        });
      });
      result.route = to_string(report.route);
      result.mover = to_string(report.mover);
      result.figures["transfer_bytes"] = static_cast<double>(report.bytes);
      result.figures["transfer_p50_us"] = each_transfer.percentile(50);
      setup.report(result);
    }
  }
}

}  // namespace peerlane::bench
