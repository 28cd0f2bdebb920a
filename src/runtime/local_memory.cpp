#include "runtime/local_memory.hpp"

namespace peerlane::runtime {
namespace {

[[noreturn]] void raise_named_twice() {
  raise(Errc::invalid_argument,
        "the destination names a byte twice; make its parts or its strides disjoint");
}

}  // namespace

std::unique_ptr<Region> allocate_region(const Devices& devices, Scheduler& scheduler,
                                        DeviceState& device, std::uint64_t bytes,
                                        const AllocateOptions& options) {
  auto region = std::make_unique<Region>();
  if (options.pinned && !device.context->is_host()) region->reach = backend::Reach::host;
  if (bytes == 0) return region;

  memory::Pool& pool = options.pinned ? *device.pinned : device.pool;
  const auto attempt_now = [&] {
    return options.persistent ? pool.allocate_exactly(bytes) : pool.allocate(bytes);
  };
  Address block = attempt_now();
  if (block == 0 && bytes <= pool.limit()) {
    scheduler.finish_started();  // Running work may be all that keeps dropped buffers alive.
    block = attempt_now();
  }
  if (block == 0 && bytes <= pool.limit()) {
    pool.trim();
    for (const auto& other : devices) {
      if (!options.pinned && other->context->info().uuid == device.context->info().uuid)
        other->pool.trim();
    }
    block = attempt_now();
  }
  if (block == 0 && !options.persistent) block = pool.squeeze_in(bytes);
  if (block == 0) {
    const PoolUsage usage = pool.usage();
    raise(Errc::out_of_memory,
          "{} has no room for {} bytes: its {} has {} in use and {} reserved, of at most {}; drop "
          "buffers, or ask for less",
          device.label, bytes, options.pinned ? "pinned pool (limits.pinned_pool_bytes)" : "pool",
          usage.bytes_in_use, usage.reserved_bytes, pool.limit());
  }
  region->extent = {block, block + bytes};
  region->pool = &pool;
  return region;
}

std::vector<Extent> extents_of(detail::View view, bool destination, std::uint64_t piece_limit) {
  if (view.layout != nullptr && view.extent.size() / view.layout->run_bytes() > piece_limit) {
    raise(Errc::resource_limit,
          "the view has {} pieces, and limits.view_pieces is {}; move it in slices, or raise that",
          view.extent.size() / view.layout->run_bytes(), piece_limit);
  }
  std::vector<Extent> extents;
  view.selection().for_each_run(
      [&](Extent run, std::uint64_t /*offset*/) { extents.push_back(run); });
  if (coalesce(extents) && destination) raise_named_twice();
  return extents;
}

void check_disjoint(const Operation& operation) {
  std::vector<Extent> extents;
  for (const Access& access : operation.accesses) extents.push_back(access.extent);
  if (coalesce(extents)) raise_named_twice();
}

}  // namespace peerlane::runtime
