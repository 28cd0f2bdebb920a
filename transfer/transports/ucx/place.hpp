// Where an adapter reads and writes the bytes of a half.
#pragma once

#include <optional>

#include "net/fabric.hpp"
#include "transfer/peer/transport.hpp"

namespace peerlane::transfer {

/// From the first of a view's bytes to the last. Empty if its runs are so short that packing them
/// is faster than a read for each.
Extent bounds_for_rdma(const Selection& view);

struct RdmaPlace {
  /// None unless the half's `region` holds its view, or else its stage on the GPU.
  static std::optional<RdmaPlace> of(const PeerTransfer& half);

  Selection bytes;
  bool is_view = false;
};

/// Keeps a half from settling for as long as the result lasts, which any thread may drop under any
/// lock. Under the peer's lock.
std::shared_ptr<void> hold_unsettled(Link& link, net::Fabric& fabric, const PeerTransferPtr& half);

}  // namespace peerlane::transfer
