// A local runtime's buffers: where their memory comes from, and which bytes a view of them names.
#pragma once

#include <peerlane/memory.hpp>

#include <memory>
#include <span>
#include <vector>

#include "memory/host_block.hpp"
#include "runtime/local_device.hpp"
#include "runtime/service.hpp"

namespace peerlane::transfer {
class Peers;
}

namespace peerlane::runtime {

struct LocalMemory final : detail::Memory {
  LocalMemory(std::shared_ptr<detail::Service> owner, Scheduler& by, LocalDevice& on, Region& bytes)
      : Memory(std::move(owner), on.index, bytes.extent,
               on.context->is_host() || bytes.reach.is_pinned),
        scheduler(by),
        state(on),
        region(bytes) {}
  ~LocalMemory() override {
    if (!service->forked()) scheduler.drop(state, region);
  }

  Scheduler& scheduler;
  LocalDevice& state;
  Region& region;
};

inline const LocalMemory& memory_of(detail::View view) {
  return static_cast<const LocalMemory&>(*view.memory);
}

/// If the pool has no room, it waits for running work, frees what is free, and tries again.
std::unique_ptr<Region> allocate_region(const Devices& devices, transfer::Peers& peers,
                                        Scheduler& scheduler, DeviceState& device,
                                        std::uint64_t bytes, const AllocateOptions& options);

/// Pinned if there is room. It trims the pool for that only while no device has work.
inline memory::HostBlock host_block(Scheduler& scheduler, DeviceState& device,
                                    std::uint64_t bytes) {
  return memory::allocate_host_block(device.server.pinned, bytes, [&] { return scheduler.idle(); });
}

/// Throws `resource_limit` if it would have to list more than `piece_limit` runs.
Area area_of(detail::View view, std::uint64_t piece_limit);

/// Those of all its allocations.
boost::container::small_vector<Region*, 1> regions_of(detail::View view);

/// What can reach all of the view.
backend::Reach reach_of(detail::View view);

/// Those that hold its allocations, by address; none unless other processes can map them all. It
/// may call the driver, and throws `invalid_argument` for wrapped memory that has been unmapped.
memory::Registrations exportable_ranges(detail::View view);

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
