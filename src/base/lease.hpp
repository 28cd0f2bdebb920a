#pragma once

#include <atomic>

#include "base/clock.hpp"

namespace peerlane {

/// Tells a thread that spins on some work to leave it to a caller, which is about to come again and
/// whose cache holds that work. Thread-safe.
class Lease {
 public:
  /// The most by which the work is late if the caller does not come again.
  static constexpr std::chrono::microseconds usual_span{40};

  /// It writes no more often than it must, since the other thread spins on that line.
  void renew(Time now, std::chrono::microseconds span = usual_span) noexcept {
    if (until_.load(std::memory_order_relaxed) < now + span / 2)
      until_.store(now + span, std::memory_order_relaxed);
  }
  void end() noexcept {
    if (until_.load(std::memory_order_relaxed) != Time{})
      until_.store({}, std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_held(Time now = Clock::now()) const noexcept {
    return now < until_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<Time> until_{};
};

}  // namespace peerlane
