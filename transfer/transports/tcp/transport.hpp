#pragma once

#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

/// The `tcp` route: chunks on the connection's own sockets. Small transfers go on the control
/// socket, so that nothing large holds them up. It serves any receive.
class TcpTransport final : public Transport, private ChunkPipeline::Wire {
 public:
  TcpTransport(Link& link, std::shared_ptr<ChunkPipeline> chunks)
      : link_(link), chunks_(std::move(chunks)) {}

  [[nodiscard]] Route route() const noexcept override { return Route::tcp; }
  [[nodiscard]] bool is_default() const noexcept override { return true; }

  bool prepare(PeerTransfer& half) override {
    chunks_->prepare(half);
    return true;
  }

  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override {
    if (!chunks_->is_small(receive->view.size())) link_.open_data_sockets();
    link_.session.receives.go(
        *receive, reason.value_or(receive->insisted ? RouteReason::asked_for_tcp : usual_reason()));
    return true;
  }

  void start(PeerTransferPtr send) override {
    // The wire does not tell the two usual reasons apart.
    if (send->choice->reason == RouteChoice::of(RouteReason::behind_tcp).reason)
      send->choice->reason = RouteChoice::of(usual_reason()).reason;
    if (!chunks_->is_small(send->view.size())) link_.open_data_sockets();
    chunks_->add(std::move(send), *this);
  }

  bool handle_bulk(const Frame& frame, bool on_control, const ReadBody& read) override {
    chunks_->expect({frame, on_control}, Route::tcp, [this, read](const Chunk& chunk) {
      read(chunk.memory, [this, chunk] { chunks_->land(chunk, Route::tcp, &Receives::landed); });
    });
    return true;
  }

  void flush() override { chunks_->flush(); }
  void close() override { chunks_->close(); }

 private:
  [[nodiscard]] RouteReason usual_reason() const {
    return link_.remote().is_unix() ? RouteReason::behind_unix : RouteReason::behind_tcp;
  }

  void send(const Chunk& chunk, std::function<void()> written) override {
    Frame frame = chunk.frame;
    frame.type = Frame::Type::data;
    link_.send_bulk(frame, chunk.memory, chunk.is_small, std::move(written));
  }

  Link& link_;
  const std::shared_ptr<ChunkPipeline> chunks_;
};

}  // namespace peerlane::transfer
