#pragma once

#include <atomic>
#include <string_view>

#include "base/lease.hpp"
#include "base/spin.hpp"

namespace peerlane::transfer {

/// While a caller posts many sends in a row on a socket, the network threads keep out of its way.
/// Whatever they do under the peer's lock stops the caller, and takes its cache lines. So they let
/// frames gather, and leave what they have read to its next call.
class Flood {
 public:
  // Under the peer's lock.
  void note_call(std::size_t open_sends, Time now) noexcept {
    const bool follows = now - std::exchange(last_call_, now) < max_gap;
    in_a_row_ = follows && open_sends >= min_calls ? in_a_row_ + 1 : 0;
    if (in_a_row_ >= min_calls) lease_.renew(now, span());
  }
  /// How long to leave work to the caller. Some of its calls take long, and whoever steps in then
  /// holds it up further. That pays once the flood has lasted for far longer than its end waits.
  [[nodiscard]] std::chrono::microseconds span() const noexcept {
    return in_a_row_ < long_run ? Lease::usual_span : max_gathering;
  }
  /// What has been offered, and not yet taken. It lasts while the lock is held.
  std::string_view take() noexcept {
    const std::string_view* const bytes =
        offered_.load(std::memory_order_relaxed) != nullptr ? offered_.exchange(nullptr) : nullptr;
    return bytes != nullptr ? *bytes : std::string_view();
  }

  [[nodiscard]] bool is_on(Time now = Clock::now()) const noexcept { return lease_.is_held(now); }

  // For a network thread, under no lock. These return at once unless it `is_on`.
  void let_gather() const noexcept {
    const auto most = std::min<std::chrono::nanoseconds>(max_gathering, Spinner::limit());
    for (Spinner spinner; is_on() && spinner.pause() < most;) {
    }
  }
  /// It must then `take` what is left, before `bytes` ends.
  void offer(const std::string_view& bytes) noexcept {
    offered_ = &bytes;
    let_gather();
  }

 private:
  static constexpr std::size_t min_calls = 8;
  static constexpr std::size_t long_run = 128;
  /// Longer than a call that takes many answers, or waits for a thread that does.
  static constexpr std::chrono::microseconds max_gap{250};
  static constexpr std::chrono::microseconds max_gathering{120};

  Time last_call_;
  std::uint64_t in_a_row_ = 0;
  alignas(cache_line) Lease lease_;
  std::atomic<const std::string_view*> offered_{nullptr};
};

}  // namespace peerlane::transfer
