#pragma once

#include <functional>

#include "transfer/peer/session.hpp"

namespace peerlane::transfer {

/// What a connection does for the routes that it holds. Its callbacks keep it, and so them, alive.
/// Guarded by the hub's mutex.
class Carrier {
 public:
  /// A callback for any thread. It takes the mutex and, unless the connection has ended, runs
  /// `step`; what that throws ends the connection.
  virtual net::Done guarded(net::Done step) = 0;
  /// The same for a copy that touches the half's view, whose end that then waits for. A failure
  /// aborts the half. `then` follows, though the half may be over.
  virtual net::Done tracked(const PeerTransferPtr& half, std::function<void()> then) = 0;

  /// For a receive that `ipc` cannot serve, for that reason.
  virtual void fall_back(const PeerTransferPtr& receive, RouteReason why) = 0;

 protected:
  ~Carrier() = default;
};

}  // namespace peerlane::transfer
