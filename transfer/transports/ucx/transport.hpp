#pragma once

#include <vector>

#include "transfer/transports/ucx/lender.hpp"
#include "transfer/transports/ucx/reader.hpp"

namespace peerlane::transfer {

/// The `ucx` route: the receiver reads each chunk from the sender's memory. Each side has its view
/// read or written in place if an adapter can reach that, and stages it otherwise.
///
/// A half that is over settles only once no read touches its view. If that takes more than a
/// moment, it closes the path, which needs nothing of the peer.
class UcxTransport final : public Transport {
 public:
  UcxTransport(Link& link, UcxContext& shared, std::shared_ptr<ChunkPipeline> chunks);

  [[nodiscard]] Route route() const noexcept override { return Route::ucx; }
  [[nodiscard]] bool is_default() const noexcept override {
    return has(Frame::ucx) && has(Frame::rdma) && !path_.setback();
  }
  bool prepare(PeerTransfer& half) override;
  void greet() override;
  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override;
  void start(PeerTransferPtr send) override;
  bool handle(const Frame& frame, std::string_view body) override;
  void flush() override;
  void close() override;

 private:
  [[nodiscard]] bool has(Frame::Feature feature) const noexcept {
    return (link_.terms.features & feature) != 0;
  }
  /// False unless an adapter reaches its view, or a stage that it gets on its GPU.
  bool prepare_in_place(PeerTransfer& half);
  /// For two ends that have not agreed on the route.
  std::optional<RouteReason> obstacle(bool is_insisted);
  void choose(const PeerTransferPtr& receive);
  void choose_again();
  void watch();

  Link& link_;
  UcxContext& shared_;
  const std::shared_ptr<ChunkPipeline> chunks_;
  UcxPath path_;
  UcxLender lender_{link_, shared_, path_, *chunks_};
  UcxReader reader_{link_, shared_, path_, *chunks_};
  bool peer_has_adapter_ = false;
  std::optional<RouteReason> peers_obstacle_;
  std::vector<PeerTransferPtr> undecided_;  ///< Receives that wait for a probe.
  bool is_watching_ = false;
};

}  // namespace peerlane::transfer
