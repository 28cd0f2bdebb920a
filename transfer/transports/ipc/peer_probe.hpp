#pragma once

#include "transfer/peer/transport.hpp"
#include "transfer/transports/ipc/context.hpp"

namespace peerlane::transfer {

/// Nothing, or why the GPU of `asker` cannot read, or had better not read, the peer's probe, which
/// `memory` holds on `gpu`; or if it `pushes`, write there. For the mapper, under no lock. Throws
/// if it cannot tell.
std::optional<RouteReason> probe_peer(Link& link, IpcContext& shared, const PeerTransferPtr& asker,
                                      const std::string& gpu, const backend::Export& memory,
                                      bool pushes);

}  // namespace peerlane::transfer
