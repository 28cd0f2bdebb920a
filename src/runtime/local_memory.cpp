#include "runtime/local_memory.hpp"

#include "transfer/peer/peers.hpp"

namespace peerlane::runtime {
namespace {

template <class Visit>
void for_each_other_region(detail::View view, Visit visit) {
  if (view.layout == nullptr || !view.layout->others) return;
  for (const auto& other : *view.layout->others)
    visit(static_cast<const LocalMemory&>(*other).region);
}

/// Whether the bytes that a view names twice are just those of its manifest's tied parts. Pairing
/// then checks that they get the same value both times.
bool repeats_only_tied_parts(detail::View view, const Area& area) {
  const std::uint64_t tied = view.manifest != nullptr ? view.manifest->tied_bytes() : 0;
  if (tied == 0) return false;
  std::uint64_t distinct = 0;
  area.for_each_run([&](Extent run) { distinct += run.size(); });
  return distinct + tied == view.extent.size();
}

}  // namespace

std::unique_ptr<Region> allocate_region(const Devices& devices, transfer::Peers& peers,
                                        Scheduler& scheduler, DeviceState& device,
                                        std::uint64_t bytes, const AllocateOptions& options) {
  auto region = std::make_unique<Region>();
  if (options.pinned && !device.context->is_host()) region->reach.is_pinned = true;
  if (bytes == 0) return region;

  memory::Pool& pool = options.pinned ? *device.server.pinned : device.server.pool;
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
    peers.shed_stages();
    for (const auto& other : devices) {
      if (!options.pinned && other->context->info().uuid == device.context->info().uuid) {
        other->server.pool.trim();
        other->server.copier.tables().trim();
      }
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

Area area_of(detail::View view, std::uint64_t piece_limit) {
  return view.layout != nullptr ? view.layout->footprint(piece_limit).area : Area{view.extent};
}

boost::container::small_vector<Region*, 1> regions_of(detail::View view) {
  boost::container::small_vector<Region*, 1> regions{&memory_of(view).region};
  for_each_other_region(view, [&](Region& region) { regions.push_back(&region); });
  return regions;
}

backend::Reach reach_of(detail::View view) {
  backend::Reach reach = memory_of(view).region.reach;
  for_each_other_region(view, [&](const Region& region) { reach |= region.reach; });
  return reach;
}

// The ranges of VMM memory may overlap, but each ends after the one before. So an allocation lies
// in the last that begins at or before it.
memory::Registrations exportable_ranges(detail::View view) {
  const DeviceState& device = memory_of(view).state;
  auto regions = regions_of(view);
  std::ranges::sort(regions, {}, [](const Region* region) { return region->extent.begin; });
  memory::Registrations found;
  for (const Region* region : regions) {
    const Extent extent = view.layout != nullptr ? region->extent : view.extent;
    if (extent.empty() || (!found.empty() && found.back().extent.contains(extent))) continue;
    if (region->sharing == backend::Sharing::none) {
      found.push_back(device.server.registry->find(extent));
    } else if (region->allocation) {
      found.push_back(memory::Registry::name(region->allocation, region->sharing));
      if (region->sharing == backend::Sharing::ipc_handle) found.back().owner = region->owner;
    } else {
      found.push_back(
          memory::Registry::name(device.context->share(extent, region->sharing), region->sharing));
    }
    if (found.back().sharing == backend::Sharing::none) return {};
  }
  return found;
}

void touch_scattered(Operation& operation, detail::View view, bool reads, bool writes,
                     std::uint64_t piece_limit) {
  const std::optional<Address> twice =
      writes ? view.layout->footprint(piece_limit).named_twice : std::nullopt;
  const Area& area =
      writes ? view.layout->footprint(piece_limit).area : view.layout->area_to_read(piece_limit);
  Region& region = memory_of(view).region;
  if (twice && !repeats_only_tied_parts(view, area)) {
    Address start = region.extent.begin;
    for_each_other_region(view, [&](const Region& other) {
      if (other.extent.contains({*twice, *twice + 1})) start = other.extent.begin;
    });
    raise(Errc::invalid_argument,
          "the destination names byte {} of an allocation twice; make its strides, indices or "
          "parts disjoint",
          *twice - start);
  }
  operation.touch(region, area.bounds, reads, writes);
  scheduler::Access::Extras& extras = operation.accesses.back().make_extras();
  extras.mask = area.mask;
  for_each_other_region(view, [&](Region& other) { extras.more_regions.push_back(&other); });
}

void check_disjoint(const Operation& operation) {
  std::vector<scheduler::Access> copies(operation.accesses.size());
  scheduler::AccessTable table;
  std::vector<scheduler::Conflict> conflicts;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const Area area = operation.accesses[i].area();
    copies[i].extent = area.bounds;
    copies[i].writes = true;
    if (area.mask) copies[i].make_extras().mask = area.mask;
    table.add(copies[i], conflicts);
    if (!conflicts.empty())
      raise(Errc::invalid_argument,
            "the part at {:#x} and an earlier one name a byte twice; make them disjoint",
            area.bounds.begin);
  }
}

}  // namespace peerlane::runtime
