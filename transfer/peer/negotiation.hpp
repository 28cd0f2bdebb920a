#pragma once

#include <span>

#include "transfer/peer/peer.hpp"

namespace peerlane::transfer {

struct Negotiation : Agreement {
  PeerPtr peer{};                              ///< May be null, which refuses.
  std::chrono::nanoseconds timeout = forever;  ///< That of its halves.
};

/// Decides them all, with no lock held. It waits up to `patience` for the calls of their peers.
/// Only if a peer is paused or cut off just as it agrees, it waits up to `peer_timeout`.
///
/// The caller must then post the half of each that is agreed, if only as a failed one.
void negotiate(std::span<Negotiation> all, std::chrono::nanoseconds patience);

}  // namespace peerlane::transfer
