#include "transfer/transports/ipc/transport.hpp"

#include "memory/host_copy.hpp"
#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/place.hpp"
#include "transfer/transports/stage.hpp"

namespace peerlane::transfer {

void IpcState::stop(const PeerTransferPtr& half) {
  if (transport) std::exchange(transport, nullptr)->stop(half);
}

IpcTransport::IpcTransport(Link& link, IpcContext* shared, Staging& staging)
    : link_(link), shared_(shared), staging_(staging) {
  if (shared == nullptr) return;
  early_.emplace(link, *shared, staging, exporter_.emplace(link, *shared), neighbour_);
}

void IpcTransport::greet() {
  if (shared_ == nullptr) return;
  attempt([&] { board_ = shared_->take_board(); });
  Neighbour::greet(link_, shared_->gpus, shared_->can_push, board_.get());
  // Only a board that a GPU has pinned serves a later connection.
  if (board_ && !shared_->has_gpu) board_->file = {};
}

bool IpcTransport::prepare(PeerTransfer& half) {
  if (!early_) return false;
  if (half.is_captured) {
    if (!link_.await([&] { return bindings_.has_value(); }))
      raise(Errc::unavailable, "{} does not answer; check that it runs", quote(session_.peer()));
    return bindings_->prepare(half), true;
  }
  if (!half.access) return early_->prepare(half);
  bool is_pulled = half.side == Side::send;
  if (is_pulled)
    link_.locked(false, [&] { is_pulled = !late_ || !late_->accesses().can_map(half); });
  if (is_pulled) EarlySide::prepare_unconnected(half);
  return true;
}

IpcState& IpcTransport::adopt(PeerTransfer& half) {
  if (!half.transport_state) half.transport_state = std::make_unique<IpcState>();
  IpcState::of(half).transport = {link_.keep(), this};
  return IpcState::of(half);
}

bool IpcTransport::map(const PeerTransferPtr& access) {
  if (!access->transport_state) {
    if (!late_ || !late_->accesses().can_map(*access)) return false;
    adopt(*access);
    late_->accesses().adopt(*access);
  }
  IpcState::of(*access).is_due = access->is_ready;
  late_->advance(access);
  return true;
}

void IpcTransport::share(const ExposurePtr& exposure) {
  if (grants_ && !grants_->has(exposure->id) && !exposure->segments.empty() &&
      neighbour_->has_device(exposure->server->context().is_host()) &&
      may_map(exposure->segments, neighbour_.get(), shared_->loans, staging_.max_stage_bytes))
    grants_->add(exposure);
}

void IpcTransport::unshare(std::uint64_t exposure) {
  if (grants_) grants_->withdraw(exposure);
}

void IpcTransport::take_paired(const PeerTransferPtr& half) {
  require_frame(late_.has_value(), "a half ahead of its devices");
  adopt(*half);
  if (half->is_captured) return bindings_->take_paired(half);
  if (!LateSide::is_late(*half)) return;
  if (half->side == Side::receive && half->stage.is_lent()) {
    half->stage = {};
    half->segments.clear();
  }
  late_->advance(half);
}

bool IpcTransport::serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) {
  if (shared_ == nullptr) {
    if (receive->insisted ||
        ((link_.terms.features & Frame::ipc) != 0 && link_.remote().is_local()))
      reason = RouteReason::apart;
    return false;
  }
  if (!receive->pushes) {
    IpcState::of(*receive).is_due = true;
    late_->advance(receive);
  } else if (is_relay(receive->place)) {
    session_.receives.go(*receive,
                         IpcState::of(*receive).detour.value_or(RouteReason::unexportable));
  } else {
    claims_->grant(receive);
  }
  return true;
}

void IpcTransport::start(PeerTransferPtr send) {
  require_frame(late_.has_value(), "the route ipc, which the two do not have");
  if (send->pushes) {
    IpcState::of(*send).is_due = true;
    late_->advance(send);
  } else if (is_relayed(*send)) {
    const bool on_host = send->choice->through_host;
    auto relay = exporter_->relay(Relays::id_of(send->device_index, false, on_host));
    const bool shares_gpu = !on_host && neighbour_->shares_gpu(send->server->context());
    relays_.add(std::move(send), std::move(relay), false, shares_gpu);
  }
}

bool IpcTransport::handle(const Frame& frame, std::string_view body) {
  if (shared_ != nullptr && !neighbour_ && frame.type == Frame::Type::devices) {
    neighbour_ = std::make_shared<const Neighbour>(frame, body, *link_.channel(), std::move(board_),
                                                   shared_->has_gpu);
    late_.emplace(link_, *shared_, neighbour_, relays_,
                  [this](const PeerTransferPtr& half) { bindings_->map_stage(half); });
    bindings_.emplace(link_, *shared_, neighbour_, *exporter_, late_->imports(), *early_);
    grants_.emplace(link_, *exporter_, claims_.emplace(link_, neighbour_));
    link_.context.poller.warm_up(*link_.channel());
    return true;
  }
  if (!neighbour_) return false;
  switch (frame.type) {
    case Frame::Type::ask: take_ask(frame); break;
    case Frame::Type::exposed: late_->accesses().take_exposed(frame); break;
    case Frame::Type::withdrawn: late_->accesses().take_withdrawn(frame); break;
    case Frame::Type::bind: bindings_->take_bind(frame); break;
    case Frame::Type::unbound: bindings_->take_unbound(frame); break;
    case Frame::Type::closed: exporter_->take_closed(frame); break;
    case Frame::Type::release: late_->imports().take_release(frame); break;
    case Frame::Type::pushed: take_pushed(frame); break;
    case Frame::Type::unable: take_unable(frame); break;
    case Frame::Type::relayed: take_relayed(frame, body); break;
    case Frame::Type::drained: relays_.take_drained(frame, body); break;
    case Frame::Type::give:
      late_->imports().take_reply(frame, body);
      if (frame.kind == 1) link_.context.poller.warm_up(*link_.channel());
      break;
    default: return false;
  }
  return true;
}

void IpcTransport::take_ask(const Frame& frame) {
  if (frame.of_exposure)
    return exporter_->take_ask(frame, grants_->source_of(frame.serial), *neighbour_);
  const PeerTransfer* const half =
      frame.pushes ? session_.receives.find(frame.serial) : session_.sends.find(frame.serial);
  if (half == nullptr) return exporter_->take_ask(frame, {}, *neighbour_);
  exporter_->take_ask(frame, {{*half->server, half->place, half->segments, half->view, half}},
                      *neighbour_);
}

void IpcTransport::take_pushed(const Frame& frame) {
  const PeerTransferPtr receive = session_.receives.receive_of(frame.serial, Route::ipc);
  if (!receive) return;
  require_frame(IpcState::of(*receive).claim.has_value(), "a push without a claim");
  claims_->end(*receive);
  early_->note_push(*receive, frame.kind);
  if (receive->place.is_staged) drain_stage(link_, receive, 0, receive->view.size());
  session_.receives.landed(*receive);
}

// The receive then finds its own way, as if it had come second.
void IpcTransport::take_unable(const Frame& frame) {
  const PeerTransferPtr receive = session_.receives.receive_of(frame.serial, Route::ipc);
  if (!receive) return;
  require_frame(receive->pushes && receive->arrived.empty(),
                "the end of a push that was not asked for");
  claims_->end(*receive);
  early_->note_push(*receive, frame.kind);
  receive->pushes = false;
  session_.unset_cleared(*receive);
  session_.set_cleared(*receive);
}

void IpcTransport::take_relayed(const Frame& frame, std::string_view body) {
  const auto drained = [this, pushes = frame.pushes, on_host = frame.staged, place = frame.second,
                        device = std::string(body)] {
    session_.send_frame(
        {.type = Frame::Type::drained, .pushes = pushes, .staged = on_host, .second = place},
        device);
  };
  const PeerTransferPtr receive = session_.receives.receive_of(frame.serial, Route::ipc);
  if (!receive) return drained();
  require_frame(is_relayed(*receive), "a chunk of what is not relayed");
  const IpcState& state = IpcState::of(*receive);
  const auto relay =
      receive->pushes
          ? exporter_->relay(
                Relays::id_of(receive->device_index, true, receive->choice->through_host))
          : std::shared_ptr<const backend::Mapping>(state.relay, state.relay->mapping.get());
  require_frame(relay != nullptr, "a chunk in a relay that it never asked for");
  const std::uint64_t bytes =
      note_arrival(*receive, frame.first, Relays::chunk_bytes(relay->extent(), frame.kind != 0));
  const Selection chunk = part_of({relay->extent()}, frame.second, bytes);
  const bool to_stage =
      !receive->pushes && (std::get<1>(state.relay->key) & Relays::unpinned_bit) != 0;
  const auto then = [this, receive, drained, relay, to_stage] {
    drained();
    if (!completes(*receive)) return;
    if (to_stage) drain_stage(link_, receive, 0, receive->view.size());
    session_.receives.pulled(*receive);
  };
  if (!to_stage)
    return copy_shared(link_, receive, frame.first, chunk,
                       !receive->pushes && state.device->is_across, then);
  const Address place = address_of(receive->stage.memory.get()) + frame.first;
  link_.context.network->post([chunk, place, done = link_.tracked(receive, then)] {
    memory::copy_now({{place, place + chunk.size()}}, chunk);
    done({});
  });
}

void IpcTransport::stop(const PeerTransferPtr& half) {
  if (IpcState::of(*half).is_access) return late_->accesses().forget(*half);
  claims_->withdraw(half);
  early_->note_route(*half);
}

void IpcTransport::flush() {
  relays_.flush();
  if (claims_) claims_->flush();
}

void IpcTransport::trim() {
  if (late_) late_->imports().trim();
}

void IpcTransport::close() {
  relays_.close();
  if (exporter_) exporter_->close();
  if (late_) late_->imports().close();
  if (bindings_) bindings_->close();
  if (grants_) grants_->close();
  if (claims_) claims_->close();
}

}  // namespace peerlane::transfer
