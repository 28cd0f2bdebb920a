// The benchmark's cases. docs/performance.md describes their method.
#pragma once

#include <peerlane/peerlane.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "tools/bench/result.hpp"

namespace peerlane::bench {

/// Transfers go from the runtime's first device to its second, or to itself if it has only one.
struct Setup {
  const Runtime& runtime;
  std::vector<std::uint64_t> sizes;
  std::optional<Route> route;
  Clock::duration time_per_row;
  std::function<void(const Result&)> report;

  [[nodiscard]] Device from() const { return runtime.device(0); }
  [[nodiscard]] Device to() const { return runtime.device(runtime.device_count() > 1 ? 1 : 0); }
};

void run_transfer(const Setup& setup);
void run_launch(const Setup& setup);
void run_idle(const Setup& setup);
void run_memory(const Setup& setup);
void run_compile(const Setup& setup);
void run_kernels(const Setup& setup);

}  // namespace peerlane::bench
