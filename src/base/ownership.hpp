// Checks of which thread may do what. Only a debug build makes them.
#pragma once

#include <atomic>
#include <cassert>
#include <thread>

namespace peerlane {

/// The locks that callers of the runtime need, in the order in which they may be taken. Nothing
/// slow may happen under them.
enum class HotLock : unsigned { scheduler = 1, peer = 2 };

/// Which of them this thread holds.
class HotLocks {
 public:
  static void taken([[maybe_unused]] HotLock lock) noexcept {
#ifndef NDEBUG
    assert(held < static_cast<unsigned>(lock) && "locks are taken out of order");
    held |= static_cast<unsigned>(lock);
#endif
  }
  static void released([[maybe_unused]] HotLock lock) noexcept {
#ifndef NDEBUG
    held &= ~static_cast<unsigned>(lock);
#endif
  }

  // For `assert`.
  static bool holds(HotLock lock) noexcept { return (held & static_cast<unsigned>(lock)) != 0; }
  static bool holds_none() noexcept { return held == 0; }

 private:
  static constinit inline thread_local unsigned held = 0;
};

/// A member of an object that is confined to one thread: the first that asks.
class OwningThread {
 public:
  /// For `assert`.
  bool is_this_one() noexcept {
    std::thread::id owner;
    return owner_.compare_exchange_strong(owner, std::this_thread::get_id()) ||
           owner == std::this_thread::get_id();
  }

 private:
  std::atomic<std::thread::id> owner_;
};

}  // namespace peerlane
