#include "transfer/route_table.hpp"

#include <map>
#include <utility>

#include "base/log.hpp"
#include "device/move.hpp"
#include "transfer/probe.hpp"

namespace peerlane::transfer {

RouteTable::RouteTable(std::span<const device::Site> sites, bool exports) : size_(sites.size()) {
  std::map<std::pair<backend::Context*, backend::Context*>, Way> examined;
  for (const device::Site& from : sites) {
    for (const device::Site& to : sites) {
      const auto [way, is_new] = examined.try_emplace({from.context.get(), to.context.get()});
      if (is_new) way->second = examine(from, *to.context, exports);
      ways_.push_back(way->second);
    }
  }
}

RouteTable::Way RouteTable::examine(const device::Site& site, backend::Context& to, bool exports) {
  backend::Context& from = *site.context;
  if (from.is_host() && to.is_host()) return {{Route::direct, "both are in host memory"}};
  if (from.is_host() || to.is_host()) {
    return {{Route::staged, "a GPU reaches a host device through pinned memory"}};
  }
  if (&from == &to) return {{Route::direct, "both are in one context of the same GPU"}, 0, true};

  // Where there is no VMM memory even without this peer, the pools will be plain.
  const bool has_vmm = !attempt([&] { allocate_like_pool(to, exports); });
  const char* obstacle = nullptr;
  PeerAccess access;
  if (const Failure failure = attempt([&] {
        obstacle = from.enable_peer(to);
        if (obstacle != nullptr) return;
        const auto vmm = has_vmm ? allocate_like_pool(to, exports) : nullptr;
        access = probe(site, to, vmm ? vmm->extent().begin : 0);
        if (!access.writes) {
          obstacle =
              "peer access is enabled, but a probe arrived with wrong bytes (check IOMMU and ACS)";
        }
      })) {
    if (failure->code() == Errc::device_lost)
      raise(Errc::device_lost,
            "the probe from {} to {} failed [{}]; if peer access is broken here (IOMMU, ACS), set "
            "PEERLANE_PEER_ACCESS=0",
            from.info().name, to.info().name, failure->what());
    log::warning(fmt::format("cannot probe {} to {}: {}", from.info().name, to.info().name,
                             failure->what()));
    obstacle = "peer access could not be probed, as the log says";
  }
  if (obstacle == nullptr) {
    const char* const reason = access.speed == PeerAccess::Speed::fast
                                   ? "peer access has passed its probe, and across PCIe host "
                                     "bridges has kept up with staging"
                                   : "peer access is enabled and has passed its probe";
    return {{Route::direct, reason},
            from.gpu_bit(),
            false,
            access.reads,
            access.speed == PeerAccess::Speed::slow};
  }
  from.shun_peer(to);
  return {{Route::staged, obstacle, true}};
}

RouteChoice RouteTable::choose(std::size_t from, std::size_t to, backend::Reach source,
                               backend::Reach target, std::optional<Route> insisted,
                               std::uint64_t bytes) const {
  if (insisted > Route::staged) return {Route::staged, "it leads only to a peer"};
  if (insisted == Route::staged) return {Route::staged, "the caller asked for it"};
  const Way& way = ways_[from * size_ + to];
  if (source.is_pinned || target.is_pinned) {
    if (way.one_context && source.is_pinned != target.is_pinned)
      return {Route::direct, "one side is pinned memory of the other's context"};
    return {Route::staged,
            "a pinned buffer is copied directly only to or from its own context's memory", true};
  }
  if (way.is_slow && !insisted && bytes > device::max_small_bytes)
    return {Route::staged,
            "across PCIe host bridges, the probe has measured peer access as slower than staging",
            true};
  if ((way.writer & target.closed_to) != 0) {
    if (const Way& back = ways_[to * size_ + from];
        back.reads && (back.writer & source.closed_to) == 0)
      return {.route = Route::direct,
              .reason =
                  "the target is not open to the sender's GPU, so the receiver's reads the source",
              .pulls = true};
    return {Route::staged,
            "wrapped memory is not open to the other GPU (see cuMemSetAccess and "
            "cuMemPoolSetAccess), or is another process's",
            true};
  }
  return way.choice;
}

}  // namespace peerlane::transfer
