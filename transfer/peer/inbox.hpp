#pragma once

#include <list>
#include <map>
#include <memory>

#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// Brings receives from `any_peer` together with the sessions that have messages. For each id, the
/// receives are served in order, and the senders in turn. Thread-safe, under any lock.
class Inbox {
 public:
  /// Returns a peer that had a message for it a moment ago. If there is none, it keeps the receive.
  std::shared_ptr<Peer> post(const PeerTransferPtr& receive);
  /// Whether `post` would return a peer.
  bool is_awaited(const PeerTransfer& receive);
  /// False unless it had that.
  bool withdraw(const PeerTransfer& receive);

  // For a session, under its peer's lock.
  /// The first receive that waits for such a message; or null.
  PeerTransferPtr take(const Session& sender, std::uint64_t id);
  /// The same. If there is none, it notes that the session has messages of that id.
  PeerTransferPtr take_or_note(const Session& sender, std::uint64_t id);
  /// It has none any more.
  void strike(const Session& sender, std::uint64_t id);

 private:
  struct Line {
    std::list<PeerTransferPtr> receives;
    std::list<const Session*> senders;
  };
  using Lines = std::map<std::uint64_t, Line>;

  PeerTransferPtr take_locked(const Session& sender, std::uint64_t id);
  void remove(Lines::iterator line, std::list<PeerTransferPtr>::iterator receive);
  void drop_if_empty(Lines::iterator line);

  SpinMutex mutex_;
  Lines lines_;
  std::map<const PeerTransfer*, std::list<PeerTransferPtr>::iterator> receives_;
  std::map<std::pair<const Session*, std::uint64_t>, std::list<const Session*>::iterator> senders_;
};

}  // namespace peerlane::transfer
