#pragma once

#include <boost/circular_buffer.hpp>
#include <memory>
#include <mutex>

#include "base/spin.hpp"
#include "memory/pool.hpp"

namespace peerlane::transfer {

/// The last small stages that were handed out. In a flood they end in that order, so the oldest can
/// serve again, for far less than a trip through its pool. Each keeps a whole slab from going back,
/// so all are let go as often as a pool looks for idle slabs. Thread-safe.
class RecentStages {
 public:
  using Memory = std::shared_ptr<std::byte>;

  /// With `max_count`, this bounds what it keeps from the pool.
  static constexpr std::uint64_t max_bytes = 16 << 10;

  /// The oldest, if it has that size and no other holder; else null.
  Memory reuse(std::uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (entries_.empty() || entries_.front().memory.use_count() > 1) return {};
    Entry oldest = std::move(entries_.front());
    entries_.pop_front();
    if (oldest.bytes != bytes) return {};
    entries_.push_back(std::move(oldest));
    return entries_.back().memory;
  }

  /// It takes the oldest one's place if there is no other.
  void add(Memory stage, std::uint64_t bytes) {
    std::unique_lock lock(mutex_);
    const bool is_first = entries_.empty();
    entries_.push_back({std::move(stage), bytes});
    lock.unlock();
    if (is_first && !timer_.start()) clear();
  }

  /// False if it had none.
  bool clear() noexcept {
    const std::lock_guard lock(mutex_);
    const bool had_some = !entries_.empty();
    entries_.clear();
    return had_some;
  }

  /// The same, and it ends its thread.
  void trim() noexcept {
    timer_.stop();
    clear();
  }

 private:
  static constexpr std::size_t max_count = 1024;

  struct Entry {
    Memory memory;
    std::uint64_t bytes = 0;
  };

  SpinMutex mutex_;
  boost::circular_buffer<Entry> entries_{max_count};
  memory::PeriodicTask timer_{"pl-pool", memory::Pool::idle_timeout, [this] { return clear(); }};
};

}  // namespace peerlane::transfer
