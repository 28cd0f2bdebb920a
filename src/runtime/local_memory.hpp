// A local runtime's buffers: where their memory comes from, and which bytes a view of them names.
#pragma once

#include <peerlane/memory.hpp>

#include <memory>
#include <span>
#include <vector>

#include "runtime/service.hpp"
#include "scheduler/scheduler.hpp"

namespace peerlane::runtime {

using scheduler::Devices;
using scheduler::DeviceState;
using scheduler::Draft;
using scheduler::Operation;
using scheduler::Region;
using scheduler::Scheduler;
using scheduler::Tenant;
using scheduler::Work;

struct LocalMemory final : detail::Memory {
  LocalMemory(std::shared_ptr<detail::Service> owner, Scheduler& by, DeviceState& on, Region& bytes)
      : Memory(std::move(owner), on.index, bytes.extent,
               on.context->is_host() || bytes.reach == backend::Reach::host),
        scheduler(by),
        state(on),
        region(bytes) {}
  ~LocalMemory() override {
    if (!service->forked()) scheduler.drop(state, region);
  }

  Scheduler& scheduler;
  DeviceState& state;
  Region& region;
};

inline const LocalMemory& memory_of(detail::View view) {
  return static_cast<const LocalMemory&>(*view.memory);
}

/// If the pool has no room, it waits for running work, frees what is free, and tries again.
std::unique_ptr<Region> allocate_region(const Devices& devices, Scheduler& scheduler,
                                        DeviceState& device, std::uint64_t bytes,
                                        const AllocateOptions& options);

/// Throws `resource_limit` if it would have to list more than `piece_limit` runs.
Area area_of(detail::View view, std::uint64_t piece_limit);

/// What can reach all of the view.
backend::Reach reach_of(detail::View view);

/// Those that hold its allocations, by address; none unless they hold them all.
boost::container::small_vector<backend::SegmentName, 1> segments_of(detail::View view);

void touch_scattered(Operation& operation, detail::View view, bool reads, bool writes,
                     std::uint64_t piece_limit);

/// Adds the view's bytes to what the operation touches. Throws as `area_of` does, and
/// `invalid_argument` if it writes a byte twice.
inline void touch(Operation& operation, detail::View view, bool reads, bool writes,
                  std::uint64_t piece_limit) {
  if (view.layout != nullptr) return touch_scattered(operation, view, reads, writes, piece_limit);
  operation.touch(memory_of(view).region, view.extent, reads, writes);
}

/// Throws `invalid_argument` if two of the operation's accesses share a byte.
void check_disjoint(const Operation& operation);

}  // namespace peerlane::runtime
