#pragma once

#include <deque>

#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

/// The `tcp` route: chunks on the connection's own sockets. It serves any receive.
///
/// A small transfer is one frame on the control socket, so that nothing large holds it up. That is
/// *eager* while the receiver has room to keep it: it follows its offer without waiting for an
/// answer, and the transfer takes one round trip.
class TcpTransport final : public Transport, private ChunkPipeline::Wire {
 public:
  TcpTransport(Link& link, Staging& staging, std::shared_ptr<ChunkPipeline> chunks)
      : link_(link), staging_(staging), chunks_(std::move(chunks)) {}

  [[nodiscard]] Route route() const noexcept override { return Route::tcp; }
  [[nodiscard]] bool is_default() const noexcept override { return true; }

  bool prepare(PeerTransfer& half) override {
    chunks_->prepare(half);
    return true;
  }
  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override;
  void start(PeerTransferPtr send) override;
  void send_eagerly(const PeerTransferPtr& send) override;

  bool handle(const Frame& frame, std::string_view body) override;
  bool handle_bulk(const Frame& frame, const ReadBody& read) override;
  [[nodiscard]] bool is_congested() const noexcept override { return without_room_ > 0; }

  void flush() override;
  void close() override;

 private:
  [[nodiscard]] RouteReason usual_reason() const {
    return link_.remote().is_unix() ? RouteReason::behind_unix : RouteReason::behind_tcp;
  }
  /// What a receiver keeps of eager sends that have no route yet.
  [[nodiscard]] std::uint64_t eager_window() const noexcept { return 4 * link_.terms.chunk_bytes; }

  void send(const Chunk& chunk, std::function<void()> written) override;
  /// Once the host reaches its bytes.
  void queue_small(PeerTransfer& send);
  void land_small(const PeerTransferPtr& receive, std::string_view bytes);

  Link& link_;
  Staging& staging_;
  const std::shared_ptr<ChunkPipeline> chunks_;
  /// Small sends whose bytes the host reaches, in the view or in a stage.
  std::deque<PeerTransferPtr> small_sends_;
  std::size_t without_room_ = 0;  ///< Small transfers that have come, and wait for staging memory.
};

}  // namespace peerlane::transfer
