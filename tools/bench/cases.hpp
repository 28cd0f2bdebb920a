// The benchmark's cases. docs/performance.md describes their method.
#pragma once

#include <peerlane/peerlane.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "tools/bench/result.hpp"

namespace peerlane::bench {

struct Setup {
  const Runtime& runtime;
  std::vector<std::uint64_t> sizes;
  std::optional<Route> route;
  Clock::duration time_per_row;
  std::function<void(const Result&)> report;
  /// Tells the user what is left out, and why.
  std::function<void(const std::string&)> note;
  std::size_t sender = 0;
  std::size_t receiver = runtime.device_count() > 1 ? 1 : 0;
  std::string node_url{};                ///< For `node`: of one that has the same first device.
  bool uses_tls = false;                 ///< Between two processes.
  std::optional<std::uint64_t> burst{};  ///< For `small`.

  [[nodiscard]] Device from() const { return runtime.device(sender); }
  [[nodiscard]] Device to() const { return runtime.device(receiver); }
};

struct Case {
  const char* name;
  const char* summary;
  void (*run)(const Setup&);
  bool transfers;
  /// By default, on GPUs and with a `host` device. Null if it takes none.
  const char* gpu_sizes = nullptr;
  const char* host_sizes = gpu_sizes;
};

std::span<const Case> cases();

void run_small(const Setup& setup);
void run_plan(const Setup& setup);
void run_blocks(const Setup& setup);
void run_strided(const Setup& setup);
void run_pending(const Setup& setup);
void run_matrix(const Setup& setup);
void run_overlap(const Setup& setup);
void run_transfer(const Setup& setup);
void run_launch(const Setup& setup);
void run_node(const Setup& setup);
void run_idle(const Setup& setup);
void run_memory(const Setup& setup);
void run_compile(const Setup& setup);
void run_kernels(const Setup& setup);

}  // namespace peerlane::bench
