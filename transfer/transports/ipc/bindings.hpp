#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "transfer/transports/ipc/early_side.hpp"
#include "transfer/transports/ipc/imports.hpp"

namespace peerlane::transfer {

/// Binds the captured pairs of one connection: the two halves agree on a stage, and each learns the
/// other's gate. Guarded by its peer's lock, but for `prepare`.
///
/// Each half's call makes a stage, and the late side maps the early side's and drops its own. The
/// gates are on the boards. So the early side needs no further call of the driver's, and may be
/// waiting for its first replay already. If the late side cannot reach that stage, it offers one in
/// host memory instead.
class Bindings {
 public:
  Bindings(Link& link, IpcContext& shared, std::shared_ptr<const Neighbour> neighbour,
           Exporter& exporter, Imports& imports, const EarlySide& early);

  // As `Transport` has them.
  /// Gives the half its gate and its stage. Throws if it cannot.
  void prepare(PeerTransfer& half);
  [[nodiscard]] Transport::Rest commit(const PeerTransfer& half, bool must_end) const;
  void take_paired(const PeerTransferPtr& half);
  void close();

  /// Goes as far as it can, and is called again once what it has asked for has come.
  void map_stage(const PeerTransferPtr& half);

  void take_bind(const Frame& frame);
  void take_unbound(const Frame& frame);

  /// What of this side's the partner's GPU may touch, from a `bind` until its `unbound`.
  struct Lent {
    std::shared_ptr<kernels::Gate> gate;
    std::shared_ptr<std::byte> stage;  ///< Null if the partner's serves.
  };

 private:
  class Gates;
  /// Whether this side sends, and the offer's serial.
  using Key = std::pair<bool, std::uint64_t>;

  void pin_boards(backend::Context& context);
  /// Makes `stage` the half's place. False if other processes cannot map it.
  static bool place_in(PeerTransfer& half, std::shared_ptr<std::byte> stage, bool on_host);
  void offer_host_stage(const PeerTransferPtr& half);
  void send_bind(PeerTransfer& half, bool offers_stage);
  void send_unbound(Key key);
  /// Sends the `unbound` once the result has ended.
  std::shared_ptr<const void> receipt_for(Key key);
  void activate(PeerTransfer& half);

  Link& link_;
  Session& session_ = link_.session;
  IpcContext& shared_;
  const std::shared_ptr<const Neighbour> neighbour_;
  Exporter& exporter_;
  Imports& imports_;
  const EarlySide& early_;
  const std::shared_ptr<Gates> gates_;
  bool needs_host_ = false;  ///< A stage on a GPU has been out of reach.
  std::map<Key, std::shared_ptr<Lent>> lent_;
  std::list<std::shared_ptr<net::Done>> reports_;  ///< Of the receipts.

  std::mutex pinning_;  ///< Held across the driver's calls, so never under the peer's lock.
  std::shared_ptr<const void> peers_pin_;
};

}  // namespace peerlane::transfer
