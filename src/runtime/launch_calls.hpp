#pragma once

#include "runtime/launch_operations.hpp"
#include "runtime/memory_calls.hpp"

namespace peerlane::runtime {

struct LocalProgram final : detail::Program {
  LocalProgram(std::shared_ptr<detail::Service> owner, std::shared_ptr<jit::Program> kernels)
      : Program(std::move(owner)), program(std::move(kernels)) {}
  ~LocalProgram() override {
    if (service->forked()) abandon(program);
  }

  std::shared_ptr<jit::Program> program;
};

/// Turns launches and the ends of profiles into operations, and submits them. Thread-safe.
class LaunchCalls {
 public:
  LaunchCalls(Scheduler& scheduler, scheduler::OperationStore& store, MemoryCalls& memory,
              std::uint64_t view_pieces)
      : scheduler_(scheduler), store_(store), memory_(memory), view_pieces_(view_pieces) {}

  // As `Service` has them.
  Operation* launch(LocalDevice& device, const detail::LaunchRequest& request, Tenant* tenant);
  std::shared_ptr<detail::Stopwatch> start_profile(std::shared_ptr<detail::Service> service,
                                                   LocalDevice& device, Tenant* tenant);
  Operation* end_profile(detail::Stopwatch& stopwatch);

  // The steps of a launch, for plans.
  /// Checks it against its kernel. Returns whether it has checked arguments.
  static bool prepare(LaunchOperation& launch, const detail::LaunchRequest& request);
  /// Adds the bytes that it touches.
  static void declare(LaunchOperation& launch, const detail::LaunchRequest& request,
                      std::uint64_t view_pieces);

 private:
  void add_bounds_checks(LaunchOperation& launch);
  Operation* submit_after_read(Draft<LaunchOperation> launch, detail::View grid,
                               Preparation preparation);

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  MemoryCalls& memory_;
  const std::uint64_t view_pieces_;
};

}  // namespace peerlane::runtime
