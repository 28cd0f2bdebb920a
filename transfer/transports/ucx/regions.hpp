#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "memory/periodic_task.hpp"
#include "transfer/peer/exposures.hpp"
#include "transfer/peer/transport.hpp"
#include "transfer/transports/staging.hpp"
#include "transfer/transports/ucx/gpu_direct.hpp"

namespace peerlane::transfer {

/// Registers each slab, and each of the application's GPU allocations, once for as long as it
/// lasts. Thread-safe.
class RdmaRegions {
 public:
  RdmaRegions(net::Fabric& fabric, const GpuDirects& gpus, Staging& staging)
      : fabric_(fabric), gpus_(gpus), staging_(staging) {}

  // Within the application's call, and under no lock. Null if the view must be staged.
  net::RdmaRegionPtr of_half(const PeerTransfer& half);
  net::RdmaRegionPtr of_exposure(const Exposure& exposure);

  /// For pinned staging memory. Under no lock. Throws `unavailable`.
  net::RdmaRegionPtr of_staging(Extent bytes);
  /// The same under the peer's lock: calls `then` now, or else later and as `Link::guarded` does.
  void with_staging(Link& link, Extent bytes,
                    std::function<void(const Failure&, net::RdmaRegionPtr)> then);

  /// Lets go of the application's memory.
  void trim();

 private:
  struct Entry {
    net::RdmaRegionPtr region;  ///< Null if the adapters have refused it.
    // Of the application's memory.
    backend::Context* gpu = nullptr;
    Extent extent{};
    backend::Sharing sharing = backend::Sharing::none;
  };
  /// The registries may outlive it.
  struct Cache {
    std::optional<net::RdmaRegionPtr> find(std::uint64_t id);
    void erase(std::uint64_t id);

    std::mutex mutex;
    std::map<std::uint64_t, Entry> entries;  ///< By `Registration::id`.
  };

  /// `least_wrapped_bytes` is for wrapped host memory, which is registered anew each time.
  net::RdmaRegionPtr of_view(device::DeviceServer& server, const Selection& view,
                             backend::Reach reach, std::uint64_t least_wrapped_bytes);
  net::RdmaRegionPtr of_slab(memory::Registry& registry, const memory::Registration& slab,
                             const GpuDirect* gpu);
  net::RdmaRegionPtr of_allocation(backend::Context& context, const GpuDirect& gpu, Extent bytes);
  void keep(memory::Registry& registry, const memory::Registration& slab,
            net::RdmaRegionPtr region);
  /// Null, and the log says why, if the adapters refuse it.
  net::RdmaRegionPtr try_registering(Extent extent, const GpuDirect* gpu);
  [[nodiscard]] std::pair<memory::Registry*, memory::Registration> staging_slab(Extent bytes) const;
  /// Drops the allocations that have been freed. False if none is left.
  bool sweep() noexcept;

  net::Fabric& fabric_;
  const GpuDirects& gpus_;
  Staging& staging_;
  const std::shared_ptr<Cache> cache_ = std::make_shared<Cache>();
  std::atomic_flag was_refused_;
  memory::PeriodicTask sweeper_{"pl-ucx-sweep", std::chrono::milliseconds(500),
                                [this] { return sweep(); }};
};

}  // namespace peerlane::transfer
