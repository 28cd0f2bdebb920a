#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <new>
#include <span>
#include <vector>

#include "base/prefetch.hpp"
#include "base/spin.hpp"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace peerlane {

/// Blocks of one size that are kept for reuse. The heap hands a drained queue's pages back, and
/// faulting them in again would cost more than the rest of a call. Thread-safe.
template <std::size_t Bytes>
class BlockCache {
 public:
  static constexpr std::size_t block_bytes = Bytes;

  /// For `std::allocate_shared`.
  template <class T>
  struct Allocator {
    using value_type = T;  // NOLINT(readability-identifier-naming)

    explicit Allocator(BlockCache& from) noexcept : cache(&from) {}
    template <class Other>
    Allocator(const Allocator<Other>& other) noexcept : cache(other.cache) {}

    T* allocate(std::size_t /*one*/) {
      static_assert(sizeof(T) <= Bytes);
      return static_cast<T*>(cache->take());
    }
    void deallocate(T* block, std::size_t /*one*/) noexcept {
      cache->template give_back<T>({&block, 1});
    }
    bool operator==(const Allocator&) const = default;

    BlockCache* cache;
  };

  explicit BlockCache(std::size_t max_spare) { spare_.reserve(max_spare); }
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache() {
    for (void* block : spare_) ::operator delete(block, alignment);
  }

  void* take() {
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      lock.unlock();
      return ::operator new(Bytes, alignment);
    }
    void* const block = spare_.back();
    spare_.pop_back();
    if (!spare_.empty()) prefetch(spare_.back());
    ASAN_UNPOISON_MEMORY_REGION(block, Bytes);
    return block;
  }

  /// Their objects have ended.
  template <class T>
  void give_back(std::span<T* const> blocks) noexcept {
    for ([[maybe_unused]] T* block : blocks) {
      ASAN_POISON_MEMORY_REGION(block, Bytes);
    }
    std::unique_lock lock(mutex_);
    const auto kept = blocks.first(std::min(blocks.size(), spare_.capacity() - spare_.size()));
    spare_.insert(spare_.end(), kept.begin(), kept.end());
    lock.unlock();
    for (T* block : blocks.subspan(kept.size())) ::operator delete(block, alignment);
  }

  static void prefetch(const void* block) noexcept {
    peerlane::prefetch(block, static_cast<const char*>(block) + Bytes);
  }

 private:
  static constexpr std::align_val_t alignment{cache_line};

  SpinMutex mutex_;
  std::vector<void*> spare_;
};

}  // namespace peerlane
