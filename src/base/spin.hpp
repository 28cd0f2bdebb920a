// Waking a sleeping thread costs several times what a small transfer does, so waits begin by
// spinning.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <thread>

#include "base/clock.hpp"
#include "base/futex.hpp"
#include "base/thread.hpp"

namespace peerlane {

inline void cpu_relax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Paces one spinning wait.
class Spinner {
 public:
  /// Long enough to see a 1 GiB copy end. Where cores are few, the awaited work needs this one.
  static std::chrono::nanoseconds limit() noexcept {
    return std::chrono::microseconds(crowded() ? 50 : 2000);
  }

  /// Pauses for a moment, and returns how long the wait has lasted.
  std::chrono::nanoseconds pause() noexcept {
    const Time now = Clock::now();
    if (start_ == Time{}) start_ = now;
    if (crowded() || now - start_ > std::chrono::microseconds(50)) {
      std::this_thread::yield();
    } else {
      cpu_relax();
    }
    return now - start_;
  }

 private:
  static bool crowded() noexcept { return usable_cores() <= 2; }

  Time start_{};
};

/// A mutex for sections far shorter than a sleep and a wake-up.
class SpinMutex {
 public:
  void lock() noexcept {
    if (!try_lock()) wait_and_lock();
  }
  bool try_lock() noexcept {
    std::uint32_t expected = free;
    return state_.compare_exchange_strong(expected, held, std::memory_order_acquire);
  }
  void unlock() noexcept {
    if (state_.exchange(free, std::memory_order_release) == contended) futex_wake_all(state_);
  }

 private:
  enum : std::uint32_t { free, held, contended };

  // It spins on a load, where `std::mutex::try_lock` would keep taking the line from the holder.
  [[gnu::noinline]] void wait_and_lock() noexcept {
    for (int round = 0; round < 1000; ++round) {
      if (state_.load(std::memory_order_relaxed) == free && try_lock()) return;
      cpu_relax();
    }
    while (state_.exchange(contended, std::memory_order_acquire) != free)
      futex_wait(state_, contended, never);
  }

  std::atomic<std::uint32_t> state_{free};
};

}  // namespace peerlane
