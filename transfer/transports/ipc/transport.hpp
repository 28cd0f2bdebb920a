#pragma once

#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/exporter.hpp"
#include "transfer/transports/ipc/puller.hpp"

namespace peerlane::transfer {

/// The `ipc` route: the receiver maps the sender's memory, and copies from it.
class IpcTransport final : public Transport {
 public:
  /// `threads` is null unless the two ends share memory.
  IpcTransport(Link& link, IpcThreads* threads) : link_(link) {
    if (threads == nullptr) return;
    exporter_.emplace(link, *threads);
    puller_.emplace(link, *threads);
  }

  [[nodiscard]] Route route() const noexcept override { return Route::ipc; }
  [[nodiscard]] bool is_default() const noexcept override { return puller_.has_value(); }

  bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) override {
    if (puller_) {
      puller_->serve(receive);
    } else if (receive->insisted ||
               ((link_.terms.features & Frame::ipc) != 0 && link_.remote().is_local())) {
      reason = RouteReason::apart;
    }
    return puller_.has_value();
  }

  void start(PeerTransferPtr send) override {
    require_frame(exporter_.has_value(), "the route ipc, which the two do not have");
    if (send->choice->relayed) exporter_->relay(std::move(send));
  }

  bool handle(const Frame& frame, std::string_view body) override {
    if (!puller_) return false;
    switch (frame.type) {
      case Frame::Type::ask: exporter_->take_ask(frame, body); break;
      case Frame::Type::drained: exporter_->take_drained(frame, body); break;
      case Frame::Type::release: puller_->imports().take_release(frame); break;
      case Frame::Type::relayed: puller_->take_relayed(frame, body); break;
      case Frame::Type::give:
        puller_->imports().take_reply(frame, body);
        link_.context.poller->wake();
        break;
      default: return false;
    }
    return true;
  }

  void flush() override {
    if (exporter_) exporter_->flush();
  }

  void close() override {
    if (exporter_) exporter_->close();
    if (puller_) puller_->imports().close();
  }

 private:
  Link& link_;
  std::optional<Exporter> exporter_;
  std::optional<Puller> puller_;
};

}  // namespace peerlane::transfer
