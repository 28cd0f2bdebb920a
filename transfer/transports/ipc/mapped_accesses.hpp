#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>

#include "transfer/transports/ipc/neighbour.hpp"
#include "transfer/transports/ipc/state.hpp"

namespace peerlane::transfer {

/// The gets and puts that this side makes by itself, in exposures that a neighbour has granted.
/// Each is the late side of a pair whose early side is always ready. Guarded by its peer's lock.
///
/// An access counts only if its claim has held from before its copy until after it. If not, the
/// owner is asked, which alone can say why.
class MappedAccesses {
 public:
  MappedAccesses(Link& link, std::shared_ptr<const Neighbour> owner)
      : link_(link), owner_(std::move(owner)) {}

  /// Whether it would `adopt` that access or look-up.
  [[nodiscard]] bool can_map(const PeerTransfer& half) const;
  /// Gives it the exposure's place as its partner's.
  void adopt(PeerTransfer& half);
  /// For one that is ready, and has found its way or an obstacle.
  void start(const PeerTransferPtr& half);
  /// For one that has ended.
  void forget(PeerTransfer& half);

  void take_exposed(const Frame& frame);
  void take_withdrawn(const Frame& frame);

 private:
  struct Granted {
    Place place;
    std::uint64_t size = 0;
    bool writable = false;
    std::uint64_t claim = 0;
    boost::unordered_flat_set<PeerTransfer*> users{};
  };

  [[nodiscard]] bool holds_claim(const PeerTransfer& half) const;
  /// Ends it, or else leaves it to the owner.
  void finish(PeerTransfer& half, bool has_landed);

  Link& link_;
  Session& session_ = link_.session;
  const std::shared_ptr<const Neighbour> owner_;
  boost::unordered_flat_map<std::uint64_t, Granted> granted_;  ///< By exposure.
};

}  // namespace peerlane::transfer
