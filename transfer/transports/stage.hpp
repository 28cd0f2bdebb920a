// The copies between a half's view and the memory that its transport moves. All here is guarded by
// the peer's lock, calls no driver, and ends as `Link::tracked` says.
#pragma once

#include "transfer/peer/transport.hpp"

namespace peerlane::transfer {

/// Between `own`, a part of the half's view, and `other`, which is memory that its device reaches.
/// `is_across` says that this lies on another GPU.
device::Move plan_on_device(const PeerTransfer& half, Selection own, Selection other,
                            bool is_across);

/// Copies between the half's view at `offset` and `other`, as that has it.
void copy_on_device(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Selection other,
                    bool is_across, std::function<void()> then);
/// The same with pinned memory.
void copy_with_host(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Extent pinned,
                    std::function<void()> then);
/// The same with pinned memory that the peer maps too.
void copy_with_shared_host(Link& link, const PeerTransferPtr& half, std::uint64_t offset,
                           Extent shared, std::function<void()> then);

/// A pinned stage is filled and drained in pieces of some chunks, so that the network and the bus
/// work at once. One that is lent is a single piece.
std::uint64_t piece_bytes(const Link& link, const PeerTransfer& half);

/// For a send whose gates have opened.
void fill_stage(Link& link, const PeerTransferPtr& send);
/// Within a half's call: reserves the seats that `fill_stage` will need.
void reserve_for_stage(const Link& link, PeerTransfer& half);
/// Moves those bytes of a receive's stage into its view.
void drain_stage(Link& link, const PeerTransferPtr& receive, std::uint64_t offset,
                 std::uint64_t bytes);

}  // namespace peerlane::transfer
