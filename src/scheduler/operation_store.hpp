#pragma once

#include <memory>
#include <span>
#include <utility>

#include "base/block_cache.hpp"
#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// Makes and destroys operations, and reuses their memory. Thread-safe.
class OperationStore {
 public:
  struct Destroy {
    void operator()(Operation* operation) const noexcept { store->destroy({&operation, 1}); }
    OperationStore* store;
  };
  /// An operation that has not been submitted.
  template <class Kind>
  using Draft = std::unique_ptr<Kind, Destroy>;

  /// A kind that has a part takes the store as its first argument.
  template <class Kind, class... Args>
  Draft<Kind> make(Args&&... args) {
    static_assert(sizeof(Kind) <= Blocks::block_bytes);
    static_assert(alignof(Kind) <= cache_line);
    if constexpr (std::is_constructible_v<Kind, OperationStore&, Args...>) {
      return {new (blocks_.take()) Kind(*this, std::forward<Args>(args)...), {this}};
    } else {
      return {new (blocks_.take()) Kind(std::forward<Args>(args)...), {this}};
    }
  }

  /// A part of an operation that others may hold for longer, though not for longer than the store.
  template <class Part>
  std::shared_ptr<Part> make_part() {
    return std::allocate_shared<Part>(Parts::Allocator<Part>(parts_));
  }

  // `Operation` is the first base of every kind, so its address is the block's.
  void destroy(std::span<Operation* const> operations) noexcept {
    for (Operation* operation : operations) operation->~Operation();
    blocks_.give_back(operations);
  }

  /// Drops a reference, and destroys the operation if it was the last.
  void release(Operation* operation) noexcept {
    if (operation->release()) destroy({&operation, 1});
  }

  static void prefetch(const void* block) noexcept { Blocks::prefetch(block); }

 private:
  // Each has room for the largest kind.
  using Blocks = BlockCache<14 * cache_line>;
  using Parts = BlockCache<18 * cache_line>;

  Blocks blocks_{32768};
  Parts parts_{8192};
};

template <class Kind>
using Draft = OperationStore::Draft<Kind>;

}  // namespace peerlane::scheduler
