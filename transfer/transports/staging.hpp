#pragma once

#include <peerlane/limits.hpp>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/worker.hpp"
#include "device/device_server.hpp"
#include "memory/host_block.hpp"
#include "transfer/transports/recent_stages.hpp"

namespace peerlane::transfer {

/// A stage from that pool, or null if there is no room. It waits for no kernel. Under no lock.
std::shared_ptr<std::byte> stage_in(const std::shared_ptr<memory::Pool>& pool, std::uint64_t bytes);

/// The memory that the chunks and stages of all of a runtime's peers take. Each connection bounds
/// its own chunks. Thread-safe.
class Staging {
 public:
  Staging(std::span<const device::Site> sites, const Limits& limits);

  // For chunks.
  /// Null unless the pool has room as it is. It calls no driver, so any lock may be held.
  std::shared_ptr<std::byte> reuse(std::uint64_t bytes) {
    return memory::hold(pinned_, pinned_->allocate_reserved(bytes));
  }
  /// Null if the driver has no more. Under no lock.
  std::shared_ptr<std::byte> allocate(std::uint64_t bytes) {
    return memory::hold(pinned_, pinned_->allocate(bytes));
  }
  /// Runs `task` on a thread that may wait for the driver.
  void post(std::function<void()> task);

  // For stages. They return null if there is no room, and wait for no kernel. Under no lock.
  std::shared_ptr<std::byte> stage_on_host(std::uint64_t bytes);
  std::shared_ptr<std::byte> stage_on_device(const device::DeviceServer& server,
                                             std::uint64_t bytes) {
    return stage_in(device_stages_.at(&server.context()), bytes);
  }

  /// Of the pinned memory of chunks, and of stages.
  [[nodiscard]] std::array<memory::Registry*, 2> pinned_registries() const noexcept {
    return {&pinned_->registry(), &pinned_stages_->registry()};
  }

  /// Once nothing posts any more.
  void stop() { allocator_.reset(); }
  void trim() noexcept;
  /// Gives back the free stages on the GPUs, and waits for no kernel.
  void shed() noexcept {
    for (const auto& [gpu, each] : device_stages_) each->shed();
  }

 private:
  using PoolPtr = std::shared_ptr<memory::Pool>;

  const std::shared_ptr<backend::Context> home_;

 public:
  /// A GPU's, if the runtime has one. Memory that it has pinned serves every device.
  backend::Context& context = *home_;
  /// What all stages on one GPU may take, and all pinned ones.
  const std::uint64_t max_stage_bytes;

 private:
  const PoolPtr pinned_;
  const PoolPtr pinned_stages_;
  RecentStages recent_;  ///< Of `pinned_stages_`.
  std::map<const backend::Context*, PoolPtr> device_stages_;
  std::mutex mutex_;
  std::optional<Worker> allocator_;
};

}  // namespace peerlane::transfer
