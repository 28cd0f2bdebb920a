// Independent transfers, each its own send and receive, until all have settled.
#include "base/failure.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {

void run_small(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  bool tries_nccl = !is_on_host(setup.from().allocate(0));
  for (const std::uint64_t bytes : setup.sizes) {
    Payload payload(setup, kernels, bytes, setup.burst.value_or(burst_slots(bytes)));
    std::unique_ptr<CopyBaseline> nccl;
    if (const Failure absent =
            tries_nccl ? attempt([&] { nccl = nccl_baseline(payload.source(), payload.target()); })
                       : nullptr) {
      setup.note(fmt::format("NCCL is left out: {}", absent->what()));
      tries_nccl = false;
    }

    Result dropped = payload.result("small");
    Result held = payload.result("small_held");
    Result beside_nccl = payload.result("small");
    std::vector<std::array<Transfer, 2>> futures;
    const auto hold_all = [&] {
      for (std::uint64_t slot = 0; slot < payload.slots(); ++slot)
        futures.push_back(payload.post(slot));
      for (const auto& [sent, got] : futures) sent.wait_for(forever), got.wait_for(forever);
      futures.clear();
    };
    repeat(setup.time_per_row, {&dropped, &held, &beside_nccl}, [&] {
      payload.burst(dropped);
      payload.burst(dropped, payload.baseline());
      held.wrong_bytes +=
          payload.checked([&] { held.own.add(time_of(hold_all), payload.slots()); });
      if (nccl) payload.burst(beside_nccl, *nccl);
    });
    held.bare = dropped.bare;
    setup.report(dropped);
    setup.report(held);
    if (!nccl) continue;
    beside_nccl.own = dropped.own;
    beside_nccl.baseline = nccl->name();
    setup.report(beside_nccl);
  }
}

}  // namespace peerlane::bench
