#include "transfer/route_choice.hpp"

namespace peerlane::transfer {

RouteChoice RouteChoice::of(RouteReason why) noexcept {
  const auto sockets = [](const char* reason) { return RouteChoice{Route::tcp, reason, true}; };
  const auto relay = [](const char* reason) { return RouteChoice{Route::ipc, reason, true, true}; };
  const auto through_host = [](const char* reason, bool fallback = true) {
    return RouteChoice{
        .route = Route::ipc, .reason = reason, .fallback = fallback, .through_host = true};
  };
  switch (why) {
    case RouteReason::behind_tcp: return {Route::tcp, "the peer is another runtime, behind TCP"};
    case RouteReason::behind_unix:
      return {Route::tcp, "the peer is another runtime, behind a Unix socket"};
    case RouteReason::asked_for_tcp: return {Route::tcp, "the caller asked for it"};
    case RouteReason::apart:
      return sockets(
          "the two share no memory, which takes one machine, user and network namespace");
    case RouteReason::other_kind:
      return through_host("through shared pinned memory, between a GPU and a host device", false);
    case RouteReason::no_peer_access:
      return through_host("through shared pinned memory, because the GPUs have no peer access");
    case RouteReason::gpu_out_of_reach:
      return through_host(
          "through shared pinned memory, because one side cannot map memory of the other's GPU, "
          "which CUDA_VISIBLE_DEVICES may hide");
    case RouteReason::wrong_probe:
      return through_host(
          "through shared pinned memory, because a probe of peer access arrived with wrong bytes "
          "(check IOMMU and ACS)");
    case RouteReason::slow_probe:
      return through_host(
          "through shared pinned memory, because across PCIe host bridges a probe has measured "
          "peer access as slower");
    case RouteReason::no_relay:
      return sockets("neither the source nor a buffer in its place could be mapped");
    case RouteReason::mapped: return {Route::ipc, "the receiver maps the source"};
    case RouteReason::mapped_across:
      return {Route::ipc, "the receiver maps the source, by peer access that has passed its probe"};
    case RouteReason::pushed: return {Route::ipc, "the sender maps the destination"};
    case RouteReason::pushed_across:
      return {Route::ipc,
              "the sender maps the destination, by peer access that has passed its probe"};
    case RouteReason::staged:
      return {Route::ipc, "staged, because the memory that was posted first cannot be mapped"};
    case RouteReason::unexportable:
      return {Route::ipc,
              "relayed through a shared buffer, because the memory that was posted first can be "
              "neither mapped nor staged whole",
              false, true};
    case RouteReason::served:
      return {Route::ipc,
              "relayed through a shared buffer, because the exposed memory cannot be mapped, or "
              "this runtime has mapped 2,048 of that peer's exposures",
              false, true};
    case RouteReason::mapping_refused:
      return relay("relayed through a shared buffer, because mapping the source was refused");
    case RouteReason::mapping_limit:
      return relay(
          "relayed through a shared buffer, because the receiver is at limits.ipc_mappings");
    case RouteReason::too_scattered:
      return relay("relayed through a shared buffer, because the source has too many pieces");
    case RouteReason::asked_for_ucx: return {Route::ucx, "the caller asked for it"};
    case RouteReason::rdma: return {Route::ucx, "both ends have an RDMA adapter"};
    case RouteReason::no_adapter:
      return {Route::tcp, "one of the two has no active RDMA adapter, or has PEERLANE_RDMA=0"};
    case RouteReason::ucx_with_tls: return sockets("the two use TLS, and RDMA does not encrypt");
    case RouteReason::ucx_not_built: return sockets("one of the two was built without UCX");
    case RouteReason::ucx_not_loaded:
      return sockets("one of the two cannot load UCX 1.13 or later, as its log says");
    case RouteReason::ucx_not_started:
      return sockets("the UCX of one of the two cannot use its RDMA adapter, as its log says");
    case RouteReason::ucx_silent_probe:
      return sockets("a probe has not crossed by RDMA in time (check that the two share a fabric)");
    case RouteReason::ucx_wrong_probe:
      return sockets("a probe has crossed by RDMA with wrong bytes (check IOMMU and ACS)");
    case RouteReason::ucx_failed:
      return sockets("UCX has failed between the two, as the log says, and will be tried again");
  }
  return {Route::tcp, "the receiver chose it"};
}

RouteChoice RouteChoice::of(Route route, bool relayed, std::uint64_t why) noexcept {
  RouteChoice choice = of(static_cast<RouteReason>(why < 255 ? why : 255));
  choice.route = route;
  choice.relayed = relayed;
  return choice;
}

}  // namespace peerlane::transfer
