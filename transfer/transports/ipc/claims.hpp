#pragma once

#include <deque>
#include <vector>

#include "transfer/transports/ipc/neighbour.hpp"
#include "transfer/transports/ipc/state.hpp"

namespace peerlane::transfer {

/// The claims that this side grants on one connection. The other's GPU may write to a receive, or
/// access an exposure, only while that has a claim, which this side can withdraw without the
/// other's host. Guarded by its peer's lock.
class Claims {
 public:
  Claims(Link& link, std::shared_ptr<const Neighbour> sender)
      : link_(link), sender_(std::move(sender)) {}

  /// As a step takes it, for the sender: `grant` is from the wire, and `board` is its own.
  static kernels::Claim read(std::uint64_t grant, Board& board, std::size_t device);

  /// The index of a claim on its board. Throws `peer_lost` if there is none such.
  static std::uint32_t index_of(std::uint64_t grant);

  /// For an exposure: a claim as the wire has it. Nothing if exposures have their half of all.
  std::optional<std::uint64_t> grant_lasting();
  /// Withdraws that one, and keeps `exposure` until the accesses that have begun have ended.
  void withdraw_lasting(std::uint64_t grant, std::shared_ptr<const void> exposure);

  /// Tells the sender to push, now or once a claim is free.
  void grant(const PeerTransferPtr& receive);
  /// The sender has said that its push has ended, or will never begin.
  void end(PeerTransfer& receive);
  /// If the sender's GPU is copying at this moment, the receive's end waits for that.
  void withdraw(const PeerTransferPtr& receive);
  void flush();
  void close() { waiting_.clear(); }

 private:
  [[nodiscard]] bool has_free() const noexcept {
    return !free_.empty() || used_ < Board::claim_count;
  }
  std::uint64_t take_free();

  Link& link_;
  const std::shared_ptr<const Neighbour> sender_;
  std::deque<PeerTransferPtr> waiting_;
  std::vector<std::uint32_t> free_;
  std::uint32_t used_ = 0;  ///< None after these has ever been granted.
  std::uint32_t lasting_ = 0;
  std::uint32_t last_token_ = 0;
};

}  // namespace peerlane::transfer
