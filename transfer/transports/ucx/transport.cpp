#include "transfer/transports/ucx/transport.hpp"

#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {

UcxTransport::UcxTransport(Link& link, UcxContext& shared, std::shared_ptr<ChunkPipeline> chunks)
    : link_(link),
      shared_(shared),
      chunks_(std::move(chunks)),
      path_(link, shared,
            {.on_closing = [this] { return lender_.lent_memory(); },
             .on_open = [this] { choose_again(); },
             .on_interruption = [this] { reader_.forgive(); },
             .on_failure =
                 [this](const Failure& cause) {
                   reader_.give_up(cause);
                   choose_again();
                 }}) {}

bool UcxTransport::prepare(PeerTransfer& half) {
  bool is_likely = has(Frame::ucx) && (half.insisted || has(Frame::rdma));
  bool may_take_tcp = false;
  if (is_likely && !half.insisted) {
    link_.locked(false, [&] {
      is_likely = is_default();
      may_take_tcp = !path_.is_proven();
    });
  }
  if (!is_likely || half.view.size() == 0) return is_likely;
  // Only with a pinned stage can its partner finish on either route.
  if (may_take_tcp && !half.access) chunks_->prepare(half);
  if (!half.stage && prepare_in_place(half)) return true;
  if (!half.stage) chunks_->prepare(half);
  // UCX asks the driver about all that it registers. If it refuses, the first chunk will say so.
  const Address stage = address_of(half.stage.memory.get());
  if (half.stage) attempt([&] { shared_.regions().of_staging({stage, stage + half.view.size()}); });
  return true;
}

bool UcxTransport::prepare_in_place(PeerTransfer& half) {
  half.region = shared_.regions().of_half(half);
  if (half.region) return true;
  const GpuDirect* const gpu =
      half.reach.is_pinned ? nullptr : shared_.gpu_direct(half.server->context());
  // A put is ready before its stage is filled, which only a pinned one allows for.
  const bool is_put = half.access && half.side == Side::send;
  std::shared_ptr<std::byte> stage =
      gpu != nullptr && !is_put ? gpu->stage(half.view.size()) : nullptr;
  if (!stage) return false;
  half.stage = {std::move(stage), Stage::Kind::on_device};
  half.region = gpu->stages();
  return true;
}

void UcxTransport::greet() {
  if (!shared_.has_adapter()) return;
  const auto obstacle = static_cast<std::uint8_t>(shared_.obstacle().value_or(RouteReason::rdma));
  link_.session.outbox += Frame{.type = Frame::Type::ucx_state, .kind = obstacle}.text();
  if (link_.channel() == nullptr) shared_.log_obstacle();
}

std::optional<RouteReason> UcxTransport::obstacle(bool is_insisted) {
  if (!is_insisted && !shared_.has_adapter() && !peer_has_adapter_) return {};
  if (!is_insisted && shared_.has_adapter() != peer_has_adapter_) return RouteReason::no_adapter;
  shared_.log_obstacle();
  return shared_.obstacle().value_or(peers_obstacle_.value_or(RouteReason::no_adapter));
}

bool UcxTransport::serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) {
  const bool can = has(Frame::ucx) && (receive->insisted || has(Frame::rdma));
  if (can) choose(receive);
  if (!can && !reason) reason = obstacle(receive->insisted.has_value());
  return can;
}

// After a failure, only a receive that insists waits for the next try.
void UcxTransport::choose(const PeerTransferPtr& receive) {
  if (path_.is_open())
    return link_.session.receives.go(
        *receive, receive->insisted ? RouteReason::asked_for_ucx : RouteReason::rdma);
  const bool tries = !path_.setback() || path_.may_retry();
  if (tries) path_.open();
  if (path_.setback() && !(tries && receive->insisted))
    return link_.decline(route(), receive, *path_.setback());
  undecided_.push_back(receive);
  link_.session.send_frame({.type = Frame::Type::paired, .serial = receive->serial});
}

void UcxTransport::choose_again() {
  for (const PeerTransferPtr& receive : std::exchange(undecided_, {})) {
    if (receive->session != nullptr) choose(receive);
  }
}

void UcxTransport::start(PeerTransferPtr send) {
  require_frame(has(Frame::ucx), "the route ucx, which the two do not have");
  lender_.start(std::move(send));
}

bool UcxTransport::handle(const Frame& frame, std::string_view body) {
  if (frame.type == Frame::Type::ucx_state) {
    peer_has_adapter_ = true;
    for (const RouteReason known : {RouteReason::ucx_with_tls, RouteReason::ucx_not_built,
                                    RouteReason::ucx_not_loaded, RouteReason::ucx_not_started}) {
      if (frame.kind == static_cast<std::uint8_t>(known)) peers_obstacle_ = known;
    }
    return true;
  }
  if (!has(Frame::ucx)) return false;
  switch (frame.type) {
    case Frame::Type::ucx_address: path_.take_address(frame, body); break;
    case Frame::Type::ucx_data: reader_.take_chunk(frame, body); break;
    case Frame::Type::ucx_fetched: lender_.take_fetched(frame); break;
    default: return false;
  }
  return true;
}

void UcxTransport::flush() {
  if (!has(Frame::ucx)) return;
  lender_.flush();
  chunks_->flush();
  reader_.flush();
  if (!undecided_.empty()) path_.open();
  if (lender_.lends_views() || reader_.is_reading()) watch();
}

void UcxTransport::watch() {
  constexpr std::chrono::milliseconds period{25};
  if (std::exchange(is_watching_, true)) return;
  const net::Done look = link_.guarded([this](const Failure&) {
    is_watching_ = false;
    reader_.check_progress();
    const bool is_send_overdue = lender_.is_overdue();
    if (!reader_.is_overdue() && !is_send_overdue) return;
    path_.close(false);
    lender_.recall();
  });
  link_.context.network->after(period, [look] { look({}); });
}

void UcxTransport::close() {
  chunks_->close();
  path_.drop();
  lender_.close();
  reader_.close();
  undecided_.clear();
}

}  // namespace peerlane::transfer
