// Plans, each run until it has settled.
#include <numeric>

#include "base/failure.hpp"
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

constexpr unsigned steps = 64;
constexpr int runs_per_round = 20;

Plan plan_of(const Setup& setup, const Payload& payload) {
  return setup.runtime.record([&] {
    for (std::uint64_t slot = 0; slot < payload.slots(); ++slot) (void)payload.post(slot);
  });
}

void time_transfers(const Setup& setup, const PayloadKernels& kernels, std::uint64_t bytes) {
  Payload payload(setup, kernels, bytes, std::min<std::uint64_t>(burst_slots(bytes), 1024));
  std::unique_ptr<CopyBaseline> nccl;
  if (const Failure absent = is_on_host(payload.source()) ? nullptr : attempt([&] {
        nccl = nccl_baseline(payload.source(), payload.target());
      }))
    setup.note(fmt::format("NCCL is left out: {}", absent->what()));
  const Plan plan = plan_of(setup, payload);
  Result result = payload.result("plan");
  Result beside_nccl = result;
  repeat(setup.time_per_row, {&result, &beside_nccl}, [&] {
    result.wrong_bytes += payload.checked(
        [&] { result.own.add(time_of([&] { plan.run().get(); }), payload.slots()); });
    payload.burst(result, payload.baseline());
    if (nccl) payload.burst(beside_nccl, *nccl);
  });
  setup.report(result);
  if (!nccl) return;
  beside_nccl.own = result.own;
  beside_nccl.baseline = nccl->name();
  setup.report(beside_nccl);
}

/// Steps of a launch, a transfer and a launch.
class Loop {
 public:
  /// A graph of one context is the baseline, so the second device serves only if it has the same.
  explicit Loop(const Setup& setup)
      : first_(setup.from()),
        second_(setup.to().info().name == first_.info().name &&
                        !first_.info().name.ends_with("/private")
                    ? setup.to()
                    : first_) {
    std::iota(seed_.begin(), seed_.end(), 1U);
    const std::uint64_t bytes = sizeof seed_;
    buffers = {first_.allocate(std::as_bytes(std::span(seed_))), first_.allocate(bytes),
               second_.allocate(bytes), second_.allocate(bytes)};
    const Kernel accumulate =
        first_.compile({.source = StepBuffers::source, .entry = "accumulate"});
    const Shape shape{.grid = StepBuffers::words / StepBuffers::block, .block = StepBuffers::block};
    plan = setup.runtime.record([&] {
      for (unsigned step = 0; step < steps; ++step) {
        first_.launch(accumulate, shape, buffers.x, in(buffers.seed));
        first_.send(step, buffers.x);
        second_.receive(step, buffers.y);
        second_.launch(accumulate, shape, buffers.sum, in(buffers.y));
      }
    });
  }

  /// Calls `run` so many times from zero, and returns the bytes of the sums that are wrong.
  template <class Run>
  [[nodiscard]] std::uint64_t checked(Run run) const {
    first_.fill(buffers.x, 0U).get();
    second_.fill(buffers.sum, 0U).get();
    for (int i = 0; i < runs_per_round; ++i) run();
    constexpr unsigned all = steps * runs_per_round;
    const Bytes sums = second_.read(buffers.sum).get();
    std::uint64_t wrong = 0;
    for (std::size_t i = 0; i < seed_.size(); ++i)
      wrong += sums.as<unsigned>()[i] != all * (all + 1) / 2 * seed_[i] ? sizeof(unsigned) : 0;
    return wrong;
  }

  StepBuffers buffers;
  Plan plan;

 private:
  Device first_;
  Device second_;
  std::array<unsigned, StepBuffers::words> seed_{};
};

void time_steps(const Setup& setup, const PayloadKernels& kernels) {
  Setup on_one = setup;
  on_one.receiver = setup.sender;
  Payload slots(on_one, kernels, 256, 16'384);
  const Plan large = plan_of(on_one, slots);
  const Loop loop(setup);
  const StepsBaseline baseline = steps_baseline(loop.buffers, steps);

  Result whole{.name = "plan_steps", .baseline = baseline.name};
  Result call{.name = "plan_call", .baseline = baseline.name};
  Result large_call{.name = "plan_call_large", .baseline = baseline.name};
  const auto time_run = [&](Samples Result::*side, auto start, auto wait) {
    const Clock::duration in_call = time_of(start);
    (whole.*side).add(in_call + time_of(wait));
    (call.*side).add(in_call);
  };
  Run run;
  repeat(setup.time_per_row, {&whole, &call, &large_call}, [&] {
    whole.wrong_bytes += loop.checked([&] {
      time_run(
          &Result::own, [&] { run = loop.plan.run(); }, [&] { std::exchange(run, {}).get(); });
    });
    whole.wrong_bytes +=
        loop.checked([&] { time_run(&Result::bare, baseline.start, baseline.wait); });
    large_call.wrong_bytes += slots.checked([&] {
      for (int i = 0; i < runs_per_round; ++i) {
        large_call.own.add(time_of([&] { run = large.run(); }));
        std::exchange(run, {}).get();
      }
    });
  });
  call.wrong_bytes = whole.wrong_bytes;
  large_call.bare = call.bare;
  for (const Result* result : {&whole, &call, &large_call}) setup.report(*result);
}

}  // namespace

void run_plan(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  for (const std::uint64_t bytes : setup.sizes) time_transfers(setup, kernels, bytes);
  time_steps(setup, kernels);
}

}  // namespace peerlane::bench
