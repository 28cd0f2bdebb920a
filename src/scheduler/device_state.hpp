#pragma once

#include <string>

#include "device/device_server.hpp"
#include "scheduler/access_table.hpp"
#include "scheduler/journal.hpp"
#include "scheduler/lanes.hpp"
#include "scheduler/regions.hpp"

namespace peerlane::scheduler {

/// A device's server, and what the scheduler knows of the work that it has.
struct DeviceState {
  /// `options.lane_count` is `Lanes::count` for the runtime's devices.
  DeviceState(const device::Site& site, const device::DeviceServer::Options& options,
              device::Reporter& scheduler)
      : index(options.index),
        label(fmt::format("device {} ({})", index, site.context->info().name)),
        context(site.context),
        reporter(scheduler),
        server(site, options, scheduler),
        regions(server.pool, *server.pinned, accesses),
        lanes(options.lane_count) {}

  void prefetch_guarded() const noexcept { prefetch(&accesses, &lost + 1); }

  // Constant, or thread-safe.
  const std::size_t index;
  const std::string label;
  const std::shared_ptr<backend::Context> context;
  device::Reporter& reporter;
  device::DeviceServer server;

  // Guarded by the scheduler's lock.
  alignas(cache_line) AccessTable accesses;
  Regions regions;
  Lanes lanes;
  Journal journal;
  bool saw_severed = false;  ///< Whether any of its operations ever was.
  Failure lost;
};

}  // namespace peerlane::scheduler
