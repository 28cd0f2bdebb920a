// What `peerlane selftest` runs. Each check throws `Error` for a failure or a wrong byte.
#pragma once

#include <peerlane/peerlane.hpp>

#include <cstdint>
#include <optional>
#include <string>

namespace peerlane::cli {

/// One end of a route. `peer` is what its runtime calls the other end's. Without a device, the end
/// is another process's, which makes the same call.
struct RouteEnd {
  std::optional<Device> device{};
  std::string peer{};
};

struct RouteCheck {
  /// The most ids that one of the calls below uses.
  static constexpr std::uint64_t id_count = 64;

  RouteEnd from;
  RouteEnd to;
  std::optional<Route> route;
  std::uint64_t first_id = 0;
};

/// Compiles a kernel, and orders it between a write and a read.
void check_kernel(const Device& device);

/// Moves contiguous, strided and scattered bytes, and a flood of small transfers, each overwritten
/// at once behind its send. Checks every byte of the target, the gaps too. Returns the report of
/// the largest.
Report check_route(const RouteCheck& check);

/// As the sender sees it.
struct RouteSpeed {
  double latency_us = 0;            ///< The median of 4 KiB, until its send has settled.
  double gigabytes_per_second = 0;  ///< The best of a few rounds of 64 MiB.
};

/// It checks the bytes too.
RouteSpeed time_route(const RouteCheck& check);

}  // namespace peerlane::cli
