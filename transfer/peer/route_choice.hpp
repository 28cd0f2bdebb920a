#pragma once

#include <peerlane/transfer.hpp>

#include <cstdint>

namespace peerlane::transfer {

/// Why a transfer with a peer goes as it does. The wire has these numbers.
enum class RouteReason : std::uint8_t {
  behind_tcp,
  behind_unix,
  asked_for_tcp,
  apart,
  other_kind,
  no_peer_access,
  gpu_out_of_reach,
  wrong_probe,
  no_relay,
  mapped,
  mapped_across,
  unexportable,
  mapping_refused,
  mapping_limit,
  too_scattered,
  asked_for_ucx,
  rdma,
  without_ucx,
  ucx_failed,
};

/// How it goes. The receiving side decides.
struct RouteChoice {
  static RouteChoice of(RouteReason why) noexcept;
  /// From the wire, where a later release may have more reasons.
  static RouteChoice of(Route route, bool relayed, std::uint64_t why) noexcept;

  Route route = Route::tcp;
  bool relayed = false;   ///< On `ipc`: through a buffer of the sender's that can be mapped.
  bool fallback = false;  ///< Slower than what such a pair could have.
  const char* reason = "";
};

}  // namespace peerlane::transfer
