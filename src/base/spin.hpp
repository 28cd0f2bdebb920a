// Waking a sleeping thread costs several times what a small transfer does, so waits begin by
// spinning.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include "base/clock.hpp"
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
  static std::chrono::nanoseconds patience() noexcept {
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
  void lock() {
    for (int round = 0; round < 200; ++round) {
      if (mutex_.try_lock()) return;
      for (int i = 0; i < 4; ++i) cpu_relax();
    }
    mutex_.lock();
  }
  void unlock() noexcept { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace peerlane
