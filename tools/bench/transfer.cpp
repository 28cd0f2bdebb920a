// One transfer at a time, from the first call until both halves have settled.
#include "tools/bench/cases.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {

void run_transfer(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  for (const std::uint64_t bytes : setup.sizes) {
    Payload payload(setup, kernels, bytes, single_slots(bytes));
    CopyBaseline& baseline = payload.baseline();
    Result result = payload.result("transfer");

    const auto own_round = [&] {
      for (std::uint64_t slot = 0; slot < payload.slots(); ++slot) {
        result.own.add(time_of([&] {
          for (const Transfer& half : payload.post(slot)) half.get();
        }));
      }
    };
    const auto bare_round = [&] {
      baseline.prepare();
      for (std::uint64_t slot = 0; slot < payload.slots(); ++slot) {
        result.bare.add(time_of([&] {
          baseline.copy(payload.offset(slot), bytes);
          baseline.wait();
        }));
        baseline.deliver(payload.offset(slot), bytes);
      }
    };
    repeat(setup.time_per_row, {&result},
           [&] { result.wrong_bytes += payload.checked(own_round) + payload.checked(bare_round); });
    setup.report(result);
  }
}

}  // namespace peerlane::bench
