#include "scheduler/operation_store.hpp"

#include <mutex>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace peerlane::scheduler {
namespace {

constexpr std::align_val_t alignment{alignof(Operation)};

}  // namespace

OperationStore::~OperationStore() {
  for (void* block : spare_) ::operator delete(block, alignment);
}

void* OperationStore::take() {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) {
    lock.unlock();
    return ::operator new(block_bytes, alignment);
  }
  void* const block = spare_.back();
  spare_.pop_back();
  if (!spare_.empty()) prefetch(spare_.back());
  ASAN_UNPOISON_MEMORY_REGION(block, block_bytes);
  return block;
}

// `Operation` is the first base of every kind, so its address is the block's.
void OperationStore::destroy(std::span<Operation* const> operations) noexcept {
  for (Operation* operation : operations) {
    operation->~Operation();
    ASAN_POISON_MEMORY_REGION(operation, block_bytes);
  }
  std::unique_lock lock(mutex_);
  const auto kept = operations.first(std::min(operations.size(), max_spare - spare_.size()));
  spare_.insert(spare_.end(), kept.begin(), kept.end());
  lock.unlock();
  for (Operation* block : operations.subspan(kept.size())) ::operator delete(block, alignment);
}

}  // namespace peerlane::scheduler
