#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "device/zeroer.hpp"
#include "runtime/open_profiles.hpp"
#include "scheduler/scheduler.hpp"
#include "transfer/transports/staged/stager.hpp"

namespace peerlane::runtime {

using scheduler::DeviceState;
using scheduler::Draft;
using scheduler::Operation;
using scheduler::Preparation;
using scheduler::Region;
using scheduler::Scheduler;
using scheduler::Start;
using scheduler::Tenant;
using scheduler::Work;

/// All that a runtime has for one device.
struct LocalDevice : DeviceState {
  LocalDevice(const device::Site& site, const device::DeviceServer::Options& options,
              Scheduler& scheduler)
      : DeviceState(site, options, scheduler),
        stager(server, context, options.limits.staging_bytes),
        zeroer(context) {
    server.start(fmt::format("pl-device-{}", index));
  }

  static LocalDevice& of(const Operation& operation) {
    return static_cast<LocalDevice&>(operation.device);
  }

  transfer::Stager stager;
  device::Zeroer zeroer;
  OpenProfiles profiles;
  std::atomic_flag outgrew_pinned;  ///< Whether the log has said so.
};

using Devices = std::vector<std::unique_ptr<LocalDevice>>;

}  // namespace peerlane::runtime
