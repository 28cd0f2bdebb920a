// A local runtime's buffers: where their memory comes from, and which bytes a view of them names.
#pragma once

#include <peerlane/memory.hpp>

#include <memory>
#include <span>
#include <vector>

#include "base/service.hpp"
#include "runtime/scheduler.hpp"

namespace peerlane::runtime {

struct LocalMemory final : detail::Memory {
  LocalMemory(std::shared_ptr<detail::Service> owner, Scheduler& by, DeviceState& on, Region& bytes)
      : Memory(std::move(owner), on.index, bytes.extent.begin,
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

/// The view's bytes, sorted. Throws `resource_limit` past `piece_limit` runs, and
/// `invalid_argument` if it is a `destination` that names a byte twice.
std::vector<Extent> extents_of(detail::View view, bool destination, std::uint64_t piece_limit);

/// Adds the view's bytes to what the operation touches. Throws as `extents_of` does.
inline void touch(Operation& operation, detail::View view, bool reads, bool writes,
                  std::uint64_t piece_limit) {
  Region& region = memory_of(view).region;
  if (view.layout == nullptr) return operation.touch(region, view.extent, reads, writes);
  for (const Extent extent : extents_of(view, writes, piece_limit))
    operation.touch(region, extent, reads, writes);
}

/// Throws `invalid_argument` if two of the operation's accesses share a byte.
void check_disjoint(const Operation& operation);

}  // namespace peerlane::runtime
