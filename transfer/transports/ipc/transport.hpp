#pragma once

#include "transfer/transports/ipc/bindings.hpp"
#include "transfer/transports/ipc/claims.hpp"
#include "transfer/transports/ipc/early_side.hpp"
#include "transfer/transports/ipc/grants.hpp"
#include "transfer/transports/ipc/late_side.hpp"

namespace peerlane::transfer {

/// The `ipc` route. The half that is posted first has a place that the other can map: its own
/// memory, a stage or a relay. The one that is posted second maps that, and makes the copy.
class IpcTransport final : public Transport {
 public:
  /// `shared` is null unless the two ends share memory.
  IpcTransport(Link& link, IpcContext* shared, Staging& staging);

  [[nodiscard]] Route route() const noexcept override { return Route::ipc; }
  [[nodiscard]] bool is_default() const noexcept override { return shared_ != nullptr; }

  bool prepare(PeerTransfer& half) override;
  Rest commit(const PeerTransferPtr& half, bool must_end) override {
    if (half->is_captured) return bindings_ ? bindings_->commit(*half, must_end) : Rest{};
    return late_ ? late_->commit(half, must_end, staging_.max_stage_bytes) : Rest{};
  }
  void greet() override;
  void take_paired(const PeerTransferPtr& half) override;
  bool map(const PeerTransferPtr& access) override;
  void share(const ExposurePtr& exposure) override;
  void unshare(std::uint64_t exposure) override;
  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override;
  void start(PeerTransferPtr send) override;
  bool handle(const Frame& frame, std::string_view body) override;
  void flush() override;
  void trim() override;
  void close() override;

  /// As `TransportState::stop`.
  void stop(const PeerTransferPtr& half);

 private:
  IpcState& adopt(PeerTransfer& half);
  void take_ask(const Frame& frame);
  void take_pushed(const Frame& frame);
  void take_unable(const Frame& frame);
  void take_relayed(const Frame& frame, std::string_view body);

  Link& link_;
  Session& session_ = link_.session;
  IpcContext* const shared_;
  Staging& staging_;
  std::shared_ptr<OwnBoard> board_;  ///< Until the peer has named its devices.
  Relays relays_{link_};
  std::optional<Exporter> exporter_;
  std::optional<EarlySide> early_;
  // Once the peer has named its devices.
  std::shared_ptr<const Neighbour> neighbour_;
  std::optional<LateSide> late_;
  std::optional<Claims> claims_;
  std::optional<Grants> grants_;
  std::optional<Bindings> bindings_;
};

}  // namespace peerlane::transfer
