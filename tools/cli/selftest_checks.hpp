// What `peerlane selftest` runs. Each check throws `Error` for a failure or a wrong byte.
#pragma once

#include <peerlane/peerlane.hpp>

#include <cstdint>
#include <string>

namespace peerlane::cli {

/// One end of a route. `peer` is what its runtime calls the other end's.
struct RouteEnd {
  Device device;
  std::string peer{};
};

/// Compiles a kernel, and orders it between a write and a read.
void check_kernel(const Device& device);

/// Moves contiguous, strided and scattered bytes, and a flood of small transfers, each overwritten
/// at once behind its send. Checks every byte of the target, the gaps too. It uses ids from
/// `next_id` on, and advances that. Returns the report of the largest.
Report check_route(const RouteEnd& from, const RouteEnd& to, Route route, std::uint64_t& next_id);

}  // namespace peerlane::cli
