#pragma once

#include <chrono>

namespace peerlane {

/// A timeout that never ends.
inline constexpr std::chrono::nanoseconds forever = std::chrono::nanoseconds::max();

/// Nanoseconds that take any duration, `0.5s` too. One of centuries or more is `forever`.
class Timeout : public std::chrono::nanoseconds {
 public:
  template <class Rep, class Period>
  constexpr Timeout(std::chrono::duration<Rep, Period> span) noexcept
      : std::chrono::nanoseconds(clamped(span)) {}

  /// The same time, but a half that is posted to a lost peer fails sooner, if that peer is not back
  /// within `peer_timeout`. The default timeouts are of this kind.
  static constexpr Timeout unless_lost(Timeout span) noexcept {
    span.awaits_lost_peer_ = false;
    return span;
  }
  [[nodiscard]] constexpr bool awaits_lost_peer() const noexcept { return awaits_lost_peer_; }

 private:
  template <class Span>
  static constexpr std::chrono::nanoseconds clamped(Span span) noexcept {
    const double seconds = std::chrono::duration<double>(span).count();
    if (seconds >= 9e9) return forever;
    return seconds > -9e9 ? std::chrono::ceil<std::chrono::nanoseconds>(span) : -forever;
  }

  bool awaits_lost_peer_ = true;
};

}  // namespace peerlane
