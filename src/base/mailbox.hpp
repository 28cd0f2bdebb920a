#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "base/clock.hpp"
#include "base/futex.hpp"
#include "base/prefetch.hpp"
#include "base/spin.hpp"

namespace peerlane {

/// Wakes one consumer thread. A ring is never lost, and costs a system call only if it sleeps.
class Doorbell {
 public:
  void ring() noexcept {
    if (state_.exchange(rung) == sleeping) futex_wake_all(state_);
  }

  /// Consumer: whether it rang since the last call.
  bool answer() noexcept {
    return state_.load(std::memory_order_relaxed) == rung && state_.exchange(quiet) == rung;
  }

  /// Consumer: sleeps until a ring or `deadline`. May return early.
  void sleep(Time deadline) noexcept {
    std::uint32_t expected = quiet;
    if (!state_.compare_exchange_strong(expected, sleeping)) return;
    futex_wait(state_, sleeping, deadline);
    expected = sleeping;
    state_.compare_exchange_strong(expected, quiet);
  }

  /// Consumer: waits for a ring, and answers it. It spins only for a moment, since there may be
  /// hundreds like it. False at `deadline`.
  bool await(Time deadline) noexcept {
    for (Spinner spinner; !answer();) {
      if (spinner.pause() < std::chrono::microseconds(50)) continue;
      if (Clock::now() >= deadline) return false;
      sleep(deadline);
    }
    return true;
  }

 private:
  enum : std::uint32_t { quiet, rung, sleeping };

  std::atomic<std::uint32_t> state_{quiet};
};

/// A queue from any threads to the one behind `bell`, which takes everything at once.
template <class T>
class Mailbox {
 public:
  explicit Mailbox(Doorbell& bell) : bell_(bell) {}

  void push(T item) {
    std::unique_lock lock(mutex_);
    const bool first = items_.empty();
    items_.push_back(std::move(item));
    // The consumer read those lines last, and the unlock would wait for each of them.
    if (items_.size() + 4 < items_.capacity())
      prefetch(items_.data() + items_.size() + 2, items_.data() + items_.size() + 3);
    lock.unlock();
    if (first) bell_.ring();
  }

  /// Consumer, after each answered ring: replaces `batch` with all that has arrived, in order.
  void take(std::vector<T>& batch) {
    batch.clear();
    const std::lock_guard lock(mutex_);
    items_.swap(batch);
  }

 private:
  Doorbell& bell_;
  SpinMutex mutex_;
  std::vector<T> items_;
};

}  // namespace peerlane
