#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "device/command.hpp"
#include "device/planner.hpp"
#include "device/view_tables.hpp"

namespace peerlane::device {

/// A transfer or a copy of up to this much does not queue behind larger ones.
inline constexpr std::uint64_t max_small_bytes = 64 << 10;

enum class Direction { upload, download };

/// A copy, not empty, between any memory that the device reaches.
struct Move {
  [[nodiscard]] bool is_over() const noexcept { return is_abandoned != nullptr && *is_abandoned; }

  Selection to;
  Selection from;
  backend::Ends ends;
  Plan plan;
  const std::atomic<bool>* is_abandoned = nullptr;  ///< `done` keeps it alive.
  Done done{};
  /// Of a chunk of staging, which has a lane of its own and ends by itself.
  std::optional<Direction> direction{};
  bool prefers_engines = false;  ///< It takes a step only with a seat, or if `holds_a_queue`.
  bool may_gather = false;       ///< Then it also takes one in a flood, if the steps are polled.

  /// Set if a copy engine may be tried first, for a download of one run. If that is late, a step
  /// repeats the copy, and the engine may still read the source and write the same destination
  /// after `done`. This then keeps the memory of both, until its result is called. Both calls are
  /// made under no lock.
  std::function<std::function<void()>()> hold_ends{};

  // For a step.
  bool crosses_link = false;  ///< If so, a few multiprocessors are as fast as all.
  kernels::Claim claim{};
  /// Of `to` and `from`. The server makes those that are needed and missing.
  std::array<std::shared_ptr<StepTable>, 2> tables{};
  std::uint64_t last_for = 0;  ///< The `Waiter` that waits for nothing else, if there is one.
};

}  // namespace peerlane::device
