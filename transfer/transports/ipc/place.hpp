// Whether and where a neighbour can map a view.
#pragma once

#include "transfer/transports/ipc/loans.hpp"

namespace peerlane::transfer {

/// `segments` hold `view`. With none, the place is hidden.
Place place_of(const memory::Registrations& segments, const Selection& view);

inline bool is_on_host(const Place& place) {
  return place.kind == Place::Kind::host_stage || place.kind == Place::Kind::host_relay;
}
inline bool is_relay(const Place& place) {
  return place.kind == Place::Kind::relay || place.kind == Place::Kind::host_relay;
}

/// The reason of a copy that maps the other side's own memory, on this GPU or `across` two.
inline RouteReason why_mapped(bool pushes, bool is_across) {
  if (pushes) return is_across ? RouteReason::pushed_across : RouteReason::pushed;
  return is_across ? RouteReason::mapped_across : RouteReason::mapped;
}

/// Of a half whose route is chosen.
bool is_relayed(const PeerTransfer& half);

/// Whether they can be mapped only by IPC handles, which keep their owners.
bool needs_loan(const memory::Registrations& segments);

/// `neighbour` may be null. `max_lent` is the limit of `Loans::may_lend`.
bool may_map(const memory::Registrations& segments, const Neighbour* neighbour, Loans& loans,
             std::uint64_t max_lent);

}  // namespace peerlane::transfer
