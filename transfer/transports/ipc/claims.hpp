#pragma once

#include <deque>
#include <vector>

#include "transfer/transports/ipc/neighbour.hpp"
#include "transfer/transports/ipc/state.hpp"

namespace peerlane::transfer {

/// The receiving side of pushes on one connection. The sender's GPU may write to a receive only
/// while that has a claim, which this side can withdraw without the sender's host. Guarded by its
/// peer's lock.
class Claims {
 public:
  Claims(Link& link, std::shared_ptr<const Neighbour> sender)
      : link_(link), sender_(std::move(sender)) {}

  /// As a step takes it, for the sender: `grant` is from the wire, and `board` is its own.
  static kernels::Claim read(std::uint64_t grant, Board& board, std::size_t device);

  /// Tells the sender to push, now or once a claim is free.
  void grant(const PeerTransferPtr& receive);
  /// The sender has said that its push has ended, or will never begin.
  void end(PeerTransfer& receive);
  /// If the sender's GPU is copying at this moment, the receive's end waits for that.
  void withdraw(const PeerTransferPtr& receive);
  void flush();
  void close() { waiting_.clear(); }

 private:
  Link& link_;
  const std::shared_ptr<const Neighbour> sender_;
  std::deque<PeerTransferPtr> waiting_;
  std::vector<std::uint32_t> free_;
  std::uint32_t used_ = 0;  ///< None after these has ever been granted.
  std::uint32_t last_token_ = 0;
};

}  // namespace peerlane::transfer
