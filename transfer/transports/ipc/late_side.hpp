#pragma once

#include "transfer/transports/ipc/imports.hpp"
#include "transfer/transports/ipc/mapped_accesses.hpp"
#include "transfer/transports/ipc/relays.hpp"

namespace peerlane::transfer {

/// For the half of a pair that was posted second: maps its partner's place, and copies once both
/// are ready. A receive pulls, and a send pushes. Guarded by its peer's lock.
class LateSide {
 public:
  /// `resume_captured` is as for `Imports`, for the halves that are not this side's to advance.
  LateSide(Link& link, IpcContext& shared, std::shared_ptr<const Neighbour> partners,
           Relays& relays, std::function<void(const PeerTransferPtr&)> resume_captured)
      : link_(link),
        relays_(relays),
        accesses_(link, partners),
        imports_(link, shared, std::move(partners),
                 [this, resume = std::move(resume_captured)](const PeerTransferPtr& each) {
                   each->is_captured ? resume(each) : advance(each);
                 }) {}

  static bool is_late(const PeerTransfer& half) noexcept {
    return half.is_paired && half.pushes == (half.side == Side::send) &&
           half.insisted.value_or(Route::ipc) == Route::ipc;
  }

  /// Between a half and its `IpcState::partner`. It notes the half's mover.
  static device::Move plan_copy(PeerTransfer& half);

  /// For a late half, or an access that is mapped. It goes as far as it can, and is called again
  /// once what it has asked for has come, and once it `is_due`.
  void advance(const PeerTransferPtr& half);
  /// As `Transport::commit`. `max_stage_bytes` is the most that could have been staged.
  Transport::Rest commit(const PeerTransferPtr& half, bool must_end, std::uint64_t max_stage_bytes);
  Imports& imports() noexcept { return imports_; }
  MappedAccesses& accesses() noexcept { return accesses_; }

 private:
  Transport::Rest commit_unpaired(PeerTransfer& send, bool must_end);
  /// False while it waits. Then the state has a `partner`, a `relay` or an `obstacle`.
  bool find_way(const PeerTransferPtr& half);
  /// Nothing while it waits, or once it has set `IpcState::relayed`.
  std::optional<Selection> find_partner(const PeerTransferPtr& half);
  void pull(const PeerTransferPtr& receive);
  void push(const PeerTransferPtr& send);

  Link& link_;
  Session& session_ = link_.session;
  Relays& relays_;
  MappedAccesses accesses_;
  Imports imports_;
};

}  // namespace peerlane::transfer
