#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "base/worker.hpp"
#include "memory/host_block.hpp"

namespace peerlane::transfer {

/// The memory that the chunks of all of a runtime's peers pass through. Each connection bounds what
/// it takes. Thread-safe.
class Staging {
 public:
  /// `home` is a GPU's context, if the runtime has one.
  explicit Staging(const std::shared_ptr<backend::Context>& home)
      : context(*home),
        pinned_(make_pool(home, backend::Space::pinned)),
        device_(make_pool(home, backend::Space::device)) {}

  /// Null unless the pool has room as it is. It calls no driver, so any lock may be held.
  std::shared_ptr<std::byte> reuse(std::uint64_t bytes, bool on_device) {
    return memory::hold(pool(on_device), pool(on_device)->allocate_reserved(bytes));
  }
  /// Null if the driver has no more. Under no lock.
  std::shared_ptr<std::byte> allocate(std::uint64_t bytes, bool on_device) {
    return memory::hold(pool(on_device), pool(on_device)->allocate(bytes));
  }
  /// Runs `task` on a thread that may wait for the driver.
  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (!allocator_) allocator_.emplace("pl-staging");
    allocator_->post(std::move(task));
  }

  /// Once nothing posts any more.
  void stop() { allocator_.reset(); }
  void trim() noexcept {
    pinned_->trim();
    device_->trim();
  }

  backend::Context& context;

 private:
  using PoolPtr = std::shared_ptr<memory::Pool>;

  static PoolPtr make_pool(const std::shared_ptr<backend::Context>& home, backend::Space space) {
    return std::make_shared<memory::Pool>(home, space, ~std::uint64_t{0}, 256);
  }
  [[nodiscard]] const PoolPtr& pool(bool on_device) const noexcept {
    return on_device ? device_ : pinned_;
  }

  const PoolPtr pinned_;
  const PoolPtr device_;
  std::mutex mutex_;
  std::optional<Worker> allocator_;
};

}  // namespace peerlane::transfer
