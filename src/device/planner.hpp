#pragma once

#include <peerlane/transfer.hpp>

#include <cstdint>

#include "views/selection.hpp"

namespace peerlane::device {

/// Where a copy's two ends lie.
enum class Link {
  local,  ///< In one context, or both on `host`.
  peer,   ///< On two GPUs.
  bus,    ///< On a GPU and in pinned memory.
};

struct Plan {
  /// The most runs that a copy may bring to a kernel that it shares.
  static constexpr std::uint64_t few_runs = 16;

  Mover mover = Mover::copy;
  /// Its runs, if it is small enough to share a kernel with other copies; else 0.
  std::uint8_t shared_runs = 0;
  bool wants_kernel = false;      ///< Whether one would be best, if there were kernels.
  bool is_one_local_run = false;  ///< And a kernel would move it as fast as the driver does.
  std::uint64_t calls = 1;        ///< Of the driver, for the mover; an estimate if they are many.
};

/// Picks the mover for two selections of one size. Pure, and it looks only at the first few runs.
Plan plan_copy(const Selection& to, const Selection& from, Link link, bool has_kernels);

}  // namespace peerlane::device
