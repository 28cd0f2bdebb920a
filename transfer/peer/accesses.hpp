#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// What an access fails with if its notification has failed with `cause`.
Failure notification_failure(const Failure& cause);

/// The side of a session that accesses the peer's exposures: this runtime's gets, puts and
/// look-ups. Guarded by its peer's lock.
///
/// A transport may make an access through a mapping. If none does, the owner's library posts the
/// partner, and the two move as any transfer does, but take no turn.
class Accesses {
 public:
  explicit Accesses(Session& session) : session_(session) {}

  // As `Session` has them.
  void offer(const PeerTransferPtr& half, const Failure& refusal);
  void open_gate(PeerTransfer& half);
  void abort(PeerTransfer& half, const Failure& cause);
  /// For one that has waited for this connection.
  void begin(PeerTransfer& half);
  /// Once all have ended. The next connection numbers its requests anew.
  void disconnect() noexcept { last_number_ = 0; }
  /// For one that is about to end so. True if it must not, since its notification is on its way.
  bool notifies(PeerTransfer& half, const Failure& outcome);

  // From its connection.
  /// For one that no transport maps, or maps any longer. The owner is asked once it is ready.
  void decline(PeerTransfer& half);

  // From the other side.
  void take_found(const Frame& frame, std::string_view body);
  /// The get of that number, for `Receives` to pair; null if it is over.
  PeerTransferPtr take_get(std::uint64_t number);

  /// Those that need no further call to end.
  [[nodiscard]] std::uint64_t under_way() const noexcept { return under_way_; }

 private:
  void ask(PeerTransfer& half, Frame frame, std::string_view body);
  void ask_owner(PeerTransfer& half);

  Session& session_;
  std::uint64_t last_number_ = 0;
  boost::unordered_flat_map<std::uint64_t, PeerTransfer*> asked_;  ///< By number.
  std::uint64_t under_way_ = 0;
};

}  // namespace peerlane::transfer
