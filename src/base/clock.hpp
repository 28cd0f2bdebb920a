#pragma once

#include <chrono>

namespace peerlane {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline constexpr Time never = Time::max();

/// `start + span`, or `never` where that would overflow.
inline Time after(Time start, std::chrono::nanoseconds span) noexcept {
  return span >= never - start ? never : start + span;
}

inline double seconds(std::chrono::nanoseconds span) noexcept {
  return std::chrono::duration<double>(span).count();
}

}  // namespace peerlane
