#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "base/prefetch.hpp"
#include "base/spin.hpp"
#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// Makes and destroys operations, and reuses their memory: the heap hands a drained queue's pages
/// back, and faulting them in again would cost more than the rest of a call. Thread-safe.
class OperationStore {
 public:
  struct Destroy {
    void operator()(Operation* operation) const noexcept { store->destroy({&operation, 1}); }
    OperationStore* store;
  };
  /// An operation that has not been submitted.
  template <class Kind>
  using Draft = std::unique_ptr<Kind, Destroy>;

  static constexpr std::size_t block_bytes = 14 * cache_line;  ///< Room for the largest kind.

  OperationStore() { spare_.reserve(max_spare); }
  OperationStore(const OperationStore&) = delete;
  OperationStore& operator=(const OperationStore&) = delete;
  ~OperationStore();

  template <class Kind, class... Args>
  Draft<Kind> make(Args&&... args) {
    static_assert(sizeof(Kind) <= block_bytes);
    return {new (take()) Kind(std::forward<Args>(args)...), {this}};
  }

  void destroy(std::span<Operation* const> operations) noexcept;

  /// Drops a reference, and destroys the operation if it was the last.
  void release(Operation* operation) noexcept {
    if (operation->release()) destroy({&operation, 1});
  }

  static void prefetch(const void* block) noexcept {
    peerlane::prefetch(block, static_cast<const char*>(block) + block_bytes);
  }

 private:
  static constexpr std::size_t max_spare = 32768;

  void* take();

  SpinMutex mutex_;
  std::vector<void*> spare_;
};

template <class Kind>
using Draft = OperationStore::Draft<Kind>;

}  // namespace peerlane::scheduler
