#include "transfer/transports/ucx/regions.hpp"

#include <fstream>
#include <sstream>

#include "base/log.hpp"
#include "transfer/transports/ucx/place.hpp"

namespace peerlane::transfer {
namespace {

/// UCX pins all memory for writing. That would copy each page of a private mapping of a file, and
/// dirty each of a shared one.
bool is_anonymous(Extent bytes) {
  std::ifstream maps("/proc/self/maps");
  Address next = bytes.begin;
  for (std::string line; next < bytes.end && std::getline(maps, line);) {
    Extent mapped;
    char dash = 0;
    std::string access;
    std::string skipped;
    std::uint64_t inode = 0;
    std::istringstream(line) >> std::hex >> mapped.begin >> dash >> mapped.end >> access >>
        skipped >> skipped >> std::dec >> inode;
    if (mapped.end <= next) continue;
    if (mapped.begin > next || !access.starts_with("rw") || inode != 0) return false;
    next = mapped.end;
  }
  return next >= bytes.end;
}

}  // namespace

std::optional<net::RdmaRegionPtr> RdmaRegions::Cache::find(std::uint64_t id) {
  const std::lock_guard lock(mutex);
  const auto found = entries.find(id);
  return found != entries.end() ? std::optional(found->second.region) : std::nullopt;
}

void RdmaRegions::Cache::erase(std::uint64_t id) {
  const std::lock_guard lock(mutex);
  entries.erase(id);
}

net::RdmaRegionPtr RdmaRegions::of_half(const PeerTransfer& half) {
  constexpr std::uint64_t worth_pinning = 4 << 20;
  return of_view(*half.server, half.view, half.reach, worth_pinning);
}

net::RdmaRegionPtr RdmaRegions::of_exposure(const Exposure& exposure) {
  return of_view(*exposure.server, exposure.view, exposure.reach, 0);
}

net::RdmaRegionPtr RdmaRegions::of_view(device::DeviceServer& server, const Selection& view,
                                        backend::Reach reach, std::uint64_t least_wrapped_bytes) {
  backend::Context& context = server.context();
  const GpuDirect* gpu = nullptr;
  if (!context.is_host() && !reach.is_pinned) {
    const auto found = gpus_.find(&context);
    if (found == gpus_.end()) return {};
    gpu = &found->second;
  }
  const Extent bounds = bounds_for_rdma(view);
  if (bounds.empty()) return {};
  for (memory::Registry* registry : {server.registry.get(), &server.pinned->registry()}) {
    const memory::Registration slab = registry->find(bounds);
    if (slab.id != 0) return of_slab(*registry, slab, gpu);
  }
  if (gpu != nullptr) return of_allocation(context, *gpu, bounds);
  if (view.pattern || view.size() < least_wrapped_bytes || !is_anonymous(bounds)) return {};
  return try_registering(bounds, nullptr);
}

net::RdmaRegionPtr RdmaRegions::of_slab(memory::Registry& registry,
                                        const memory::Registration& slab, const GpuDirect* gpu) {
  if (const auto known = cache_->find(slab.id)) return *known;
  net::RdmaRegionPtr region = try_registering(slab.extent, gpu);
  keep(registry, slab, region);
  return region;
}

// The caller has a block of the slab, so that cannot go meanwhile. No peer has the empty name.
void RdmaRegions::keep(memory::Registry& registry, const memory::Registration& slab,
                       net::RdmaRegionPtr region) {
  const auto revoke = [weak = std::weak_ptr(cache_), id = slab.id] {
    if (const auto cache = weak.lock()) cache->erase(id);
  };
  if (!registry.add_handle(slab, "", revoke)) return;
  const std::lock_guard lock(cache_->mutex);
  cache_->entries[slab.id] = {std::move(region)};
}

// Without the driver's identity of an allocation, new memory at its address would pass for it.
net::RdmaRegionPtr RdmaRegions::of_allocation(backend::Context& context, const GpuDirect& gpu,
                                              Extent bytes) {
  constexpr std::size_t max_entries = 16384;
  memory::Registration whole;
  attempt([&] {
    auto [reach, sharing, segment] = context.inspect(bytes);
    if (sharing == backend::Sharing::ipc_handle) segment = context.share(bytes, sharing);
    whole = memory::Registry::name(std::move(segment), sharing);
  });
  if (whole.id == 0) return {};
  if (const auto known = cache_->find(whole.id)) return *known;
  if (const std::lock_guard lock(cache_->mutex); cache_->entries.size() >= max_entries) return {};
  net::RdmaRegionPtr region = try_registering(whole.extent, &gpu);
  {
    const std::lock_guard lock(cache_->mutex);
    cache_->entries[whole.id] = {region, &context, whole.extent, whole.sharing};
  }
  if (!sweeper_.start()) cache_->erase(whole.id);
  return region;
}

net::RdmaRegionPtr RdmaRegions::try_registering(Extent extent, const GpuDirect* gpu) {
  net::RdmaRegionPtr region;
  const Failure refusal = attempt([&] {
    region = gpu != nullptr ? gpu->register_memory(extent) : fabric_.register_host(extent);
  });
  if (refusal && !was_refused_.test_and_set())
    log::warning(fmt::format("{} bytes cannot be registered for RDMA, so they are staged: {}{}",
                             extent.size(), refusal->what(),
                             gpu != nullptr ? "" : "; raise `ulimit -l`"));
  return region;
}

std::pair<memory::Registry*, memory::Registration> RdmaRegions::staging_slab(Extent bytes) const {
  for (memory::Registry* registry : staging_.pinned_registries()) {
    if (memory::Registration slab = registry->find(bytes); slab.id != 0) return {registry, slab};
  }
  raise(Errc::unavailable, "{:#x} is no staging memory", bytes.begin);
}

net::RdmaRegionPtr RdmaRegions::of_staging(Extent bytes) {
  const auto [registry, slab] = staging_slab(bytes);
  if (const auto known = cache_->find(slab.id)) return *known;
  net::RdmaRegionPtr region;
  if (const Failure refusal =
          attempt([&, all = slab.extent] { region = fabric_.register_host(all); }))
    raise(Errc::unavailable, "staging memory cannot be registered: {}; raise `ulimit -l`",
          refusal->what());
  keep(*registry, slab, region);
  return region;
}

void RdmaRegions::with_staging(Link& link, Extent bytes,
                               std::function<void(const Failure&, net::RdmaRegionPtr)> then) {
  if (bytes.empty()) return then({}, {});
  if (const auto known = cache_->find(staging_slab(bytes).second.id)) return then({}, *known);
  const auto region = std::make_shared<net::RdmaRegionPtr>();
  const net::Done give = link.guarded(
      [region, then = std::move(then)](const Failure& failure) { then(failure, *region); });
  fabric_.post_registration(
      [this, bytes, region, give] { give(attempt([&] { *region = of_staging(bytes); })); });
}

bool RdmaRegions::sweep() noexcept {
  std::vector<std::pair<std::uint64_t, Entry>> allocations;
  attempt([&] {
    const std::lock_guard lock(cache_->mutex);
    for (const auto& [id, entry] : cache_->entries) {
      if (entry.gpu != nullptr) allocations.emplace_back(id, entry);
    }
  });
  for (const auto& known : allocations) {
    const Entry& entry = known.second;
    std::uint64_t id = 0;
    attempt([&] {
      id = memory::Registry::name(entry.gpu->share(entry.extent, entry.sharing), entry.sharing).id;
    });
    if (id != known.first) cache_->erase(known.first);
  }
  return !allocations.empty();
}

void RdmaRegions::trim() {
  const std::lock_guard lock(cache_->mutex);
  std::erase_if(cache_->entries, [](const auto& each) { return each.second.gpu != nullptr; });
}

}  // namespace peerlane::transfer
