#pragma once

#include <chrono>
#include <ctime>

namespace peerlane {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline constexpr Time never = Time::max();

/// `Clock::now()` as of the last timer tick, a few milliseconds ago at most, for a tenth of its
/// cost.
inline Time coarse_now() noexcept {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

/// `start + span`, or `never` where that would overflow.
inline Time after(Time start, std::chrono::nanoseconds span) noexcept {
  return span >= never - start ? never : start + span;
}

inline double seconds(std::chrono::nanoseconds span) noexcept {
  return std::chrono::duration<double>(span).count();
}

}  // namespace peerlane
