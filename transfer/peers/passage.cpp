#include "transfer/peers/passage.hpp"

namespace peerlane::transfer {

Passage Passage::of(Why why) noexcept {
  const auto sockets = [](const char* reason) { return Passage{Route::tcp, false, true, reason}; };
  const auto relay = [](const char* reason) { return Passage{Route::ipc, true, true, reason}; };
  switch (why) {
    case Why::behind_tcp: return {.reason = "the peer is another runtime, behind TCP"};
    case Why::behind_unix: return {.reason = "the peer is another runtime, behind a Unix socket"};
    case Why::asked_for_tcp: return {.reason = "the caller asked for it"};
    case Why::apart:
      return sockets(
          "the two share no memory, which takes one machine, user and network namespace");
    case Why::other_kind: return sockets("a GPU and a host device cannot map each other's memory");
    case Why::no_peer_access:
      return sockets("the receiver's GPU has no peer access to the sender's");
    case Why::gpu_out_of_reach:
      return sockets(
          "the receiver cannot map memory of the sender's GPU, which CUDA_VISIBLE_DEVICES may "
          "hide");
    case Why::wrong_probe:
      return sockets("a probe of the sender's GPU arrived with wrong bytes (check IOMMU and ACS)");
    case Why::no_relay:
      return sockets("neither the source nor a buffer in its place could be mapped");
    case Why::mapped: return {.route = Route::ipc, .reason = "the receiver maps the source"};
    case Why::mapped_across:
      return {.route = Route::ipc,
              .reason = "the receiver maps the source, by peer access that has passed its probe"};
    case Why::unexportable:
      return relay(
          "relayed through a shared buffer, because wrapped, pinned and small persistent memory "
          "cannot be exported safely");
    case Why::mapping_refused:
      return relay("relayed through a shared buffer, because mapping the source was refused");
    case Why::mapping_limit:
      return relay(
          "relayed through a shared buffer, because the receiver is at limits.ipc_mappings");
    case Why::too_scattered:
      return relay("relayed through a shared buffer, because the source has too many pieces");
    case Why::asked_for_ucx: return {.route = Route::ucx, .reason = "the caller asked for it"};
    case Why::rdma: return {.route = Route::ucx, .reason = "both ends have an RDMA device"};
    case Why::without_ucx: return sockets("a runtime uses TLS, or was built without UCX");
    case Why::ucx_failed: return sockets("UCX does not work between the two, as the log says");
  }
  return {.reason = "the receiver chose it"};
}

Passage Passage::of(Route route, bool relayed, std::uint64_t why) noexcept {
  Passage passage = of(static_cast<Why>(why < 255 ? why : 255));
  passage.route = route;
  passage.relayed = relayed;
  return passage;
}

}  // namespace peerlane::transfer
