#pragma once

#include <peerlane/limits.hpp>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.hpp"
#include "jit/loader.hpp"
#include "memory/pool.hpp"
#include "scheduler/access_table.hpp"
#include "scheduler/journal.hpp"
#include "scheduler/lanes.hpp"
#include "scheduler/open_profiles.hpp"
#include "scheduler/regions.hpp"
#include "scheduler/server.hpp"
#include "transfer/transports/staged/stager.hpp"

namespace peerlane::scheduler {

inline memory::Backing backing_of(const Limits& limits, bool exports) {
  if (exports) return memory::Backing::exported;
  return limits.ipc_mappings == 0 ? memory::Backing::plain : memory::Backing::virtual_memory;
}

/// All that a runtime has for one device.
struct DeviceState {
  DeviceState(std::size_t place, std::size_t device_count, const device::Site& site,
              const Limits& limits, Alignment alignment, bool exports, Reporter& scheduler)
      : index(place),
        label(fmt::format("device {} ({})", place, site.context->info().name)),
        context(site.context),
        reporter(scheduler),
        pool(context, backend::Space::device,
             std::min(limits.device_pool_bytes, context->info().memory_bytes), alignment.device,
             backing_of(limits, exports)),
        pinned(std::make_shared<memory::Pool>(context, backend::Space::pinned,
                                              limits.pinned_pool_bytes, alignment.pinned,
                                              backing_of(limits, false))),
        loader(*context),
        copier(site, limits),
        regions(pool, *pinned, accesses),
        lanes(device_count),
        lacked_kernels(device_count),
        server(fmt::format("pl-device-{}", place), *context, copier, lanes.size(), reporter),
        stager(server, limits.staging_bytes) {}

  /// Gives back what is free. May wait for running kernels.
  void trim() {
    pool.trim();
    pinned->trim();
    copier.tables().trim();
    loader.unload_dropped();
  }

  void prefetch_guarded() const noexcept { prefetch(&accesses, &lost + 1); }

  // Constant, or thread-safe.
  const std::size_t index;
  const std::string label;
  const std::shared_ptr<backend::Context> context;
  Reporter& reporter;
  memory::Pool pool;
  const std::shared_ptr<memory::Pool> pinned;  ///< Shared with the results of reads.
  std::atomic_flag outgrew_pinned;
  OpenProfiles profiles;
  std::atomic<std::uint64_t> tokens{0};
  jit::Loader loader;
  device::Copier copier;

  // Guarded by the scheduler's lock.
  alignas(cache_line) AccessTable accesses;
  Regions regions;
  Lanes lanes;
  Journal journal;
  bool saw_severed = false;          ///< Whether any of its operations ever was.
  std::vector<bool> lacked_kernels;  ///< For each device, whether a transfer to it has.
  Failure lost;

  Server server;
  transfer::Stager stager;
};

using Devices = std::vector<std::unique_ptr<DeviceState>>;

}  // namespace peerlane::scheduler
