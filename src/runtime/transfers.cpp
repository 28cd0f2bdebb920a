#include "runtime/transfers.hpp"

#include "runtime/captured_pairs.hpp"

namespace peerlane::runtime {
namespace {

using detail::View;
using scheduler::Stage;

/// On one device, it is the search for a cycle that finds this of scattered views.
bool shares_bytes(const TransferOperation& send, const TransferOperation& receive) {
  if (!send.view.pattern && !receive.view.pattern)
    return send.view.range.overlaps(receive.view.range);
  return &send.device != &receive.device && !send.accesses.empty() && !receive.accesses.empty() &&
         overlap(send.accesses[0].area(), receive.accesses[0].area());
}

/// Whether it waits for more than streams do already. If so, no step is parked for it.
bool is_held_back(Operation& half) {
  bool is_held = false;
  if (half.stage_reached != Stage::held || half.failure) return false;
  half.for_each_edge([&](const scheduler::Edge& edge) {
    is_held |= edge.earlier->stage_reached != Stage::finished && !edge.earlier->is_parked_on;
  });
  return is_held;
}

}  // namespace

void check_message_size(std::uint64_t bytes) {
  if (bytes > transfer::Frame::longest_message)
    raise(Errc::resource_limit, "it has {} bytes, and a message may have {}; use send() for more",
          bytes, transfer::Frame::longest_message);
}

Transfers::Transfers(Scheduler& scheduler, scheduler::OperationStore& store, transfer::Peers& peers,
                     transfer::RouteTable routes, const Limits& limits)
    : scheduler_(scheduler),
      store_(store),
      peers_(peers),
      view_pieces_(limits.view_pieces),
      coordinator_(std::move(routes), limits.failed_turns, [this] { return look_at_deadlines(); }) {
  scheduler.pair_by(*this);
  peers.report_to([this](auto ended) { take_ended(ended); });
  Section(scheduler).admission().externals_drain = [&peers] { return peers.is_draining(); };
}

Operation* Transfers::transfer(Side side, std::uint64_t id, View view,
                               const TransferOptions& options, Tenant* tenant) {
  DeviceState& device = memory_of(view).state;
  if (peers_.is_self(options.peer))
    return submit_local(make_half(side, id, view, options, tenant),
                        scheduler_.prepare(device, options.stream, tenant));
  auto half = make_half<PeerOperation>(side, id, view, options, tenant);
  half->peer_transfer->manifest = std::move(half->manifest);
  return post_to_peer(std::move(half), view, options.stream, tenant);
}

Operation* Transfers::post_to_peer(Draft<PeerOperation> half, View view, Stream stream,
                                   Tenant* tenant) {
  half->peer_transfer->find_segments = [&view] { return exportable_ranges(view); };
  if (const Region& region = memory_of(view).region;
      half->side == Side::send && view.layout == nullptr && !view.extent.empty() &&
      view.extent.size() <= device::max_small_bytes && (region.pool != nullptr || region.owner))
    half->peer_transfer->hold_view = [this, send = half.get()] { return hold_memory(*send); };
  Preparation preparation = prepare_for_peer(*half, stream, tenant);
  return submit_to_peer(std::move(half), std::move(preparation));
}

std::function<void()> Transfers::hold_memory(const Operation& send) {
  Region& region = *send.accesses.front().region;
  std::function<void()> let_go = [this, &device = send.device, &region] {
    Section(scheduler_).release(device, region);
  };
  const Section section(scheduler_);
  ++region.uses;
  return let_go;
}

// An event would take the driver to ask about, so a word tells when the stream has come so far.
Preparation Transfers::prepare_for_peer(PeerOperation& half, Stream stream, Tenant* tenant) {
  device::DeviceServer& server = half.device.server;
  Preparation preparation =
      scheduler_.prepare(half.device, server.steps ? Stream() : stream, tenant);
  if (!preparation.failure) preparation.failure = half.plan_packing(half);
  if (preparation.failure || !server.steps) return preparation;
  const transfer::PeerTransferPtr& transfer = half.peer_transfer;
  attempt_step(preparation, [&] {
    transfer::Poller& poller = peers_.start_poller();
    // A pair's end needs the peer's answer too, so there it gains nothing.
    if (transfer->access) transfer->poller = &poller;
    if (server.has_steps()) transfer->table = server.copier.tables().for_steps(half.view);
    if (!stream) return;
    ++transfer->gates;
    const bool is_watched = server.steps->watch(stream, [transfer](const Failure& fault) {
      if (fault || --transfer->gates > 0) return;
      if (const transfer::PeerPtr peer = transfer->carrier.lock()) {
        peer->ready(*transfer);
        peer->flush(transfer::Peer::Lock::reports_here);
      }
    });
    if (!is_watched) --transfer->gates;
  });
  return preparation;
}

Operation* Transfers::message(DeviceState& any, Side side, std::uint64_t id,
                              std::span<const std::byte> bytes, const MessageOptions& options,
                              Tenant* tenant) {
  check_message_size(bytes.size());
  auto half = store_.make<PeerOperation>(
      any, side, id, backend::Reach{true}, Selection{},
      TransferOptions{.peer = options.peer, .timeout = options.timeout}, tenant);
  half->is_message = half->peer_transfer->is_message = true;
  half->peer_transfer->message.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (side == Side::receive && options.peer == any_peer)
    return submit_to_any(std::move(half), scheduler_.prepare(any, {}, tenant));
  return submit_to_peer(std::move(half), scheduler_.prepare(any, {}, tenant));
}

Operation* Transfers::submit_local(Draft<TransferOperation> draft, Preparation preparation) {
  scheduler_.prefetch_for(*draft);
  if (draft->side == Side::send) draft->device.server.prefetch_mailbox();
  Section section(scheduler_);
  transfer::Matcher& matcher = coordinator_.matcher(draft->space);
  Failure failure =
      section.admission().wait_for_room(section, *draft, preparation.tenant, draft->deadline,
                                        [&] { return matcher.is_awaited(*draft); });
  const auto [waiting, failed_turn] =
      section.admission().is_closed() ? transfer::Matcher::Match{} : matcher.offer(*draft);
  TransferOperation& half = publish(draft);
  const bool meets_captured = waiting != nullptr && waiting->is_captured;
  auto* const partner = meets_captured ? nullptr : static_cast<TransferOperation*>(waiting);

  if (!failure) failure = section.refusal(half, preparation.failure);
  if (!failure && failed_turn) failure = transfer::late_partner(failed_turn, half.id);
  if (!failure && partner != nullptr) failure = plan(section, half, *partner);
  if (meets_captured) failure = static_cast<LocalCapturedHalf*>(waiting)->refuse(half);
  section.enter(half, failure, preparation);
  if (partner != nullptr)
    failure ? section.graph().fail(*partner, failure) : section.graph().pair(half, *partner);
  set_deadline(section, half);
  return &half;
}

void Transfers::check_copy(const transfer::Peers& peers, const TransferOptions& options) {
  if (!peers.is_self(options.peer))
    raise(Errc::invalid_argument,
          "both buffers are this runtime's, and `.peer` is {}; leave it out", quote(options.peer));
}

Operation* Transfers::copy(View from, View to, const TransferOptions& options, Tenant* tenant) {
  check_copy(peers_, options);
  auto send_draft = make_half(Side::send, 0, from, options, tenant);
  auto receive_draft = make_half(Side::receive, 0, to, options, tenant);
  Preparation preparation = scheduler_.prepare(
      (send_draft->device.context->is_host() ? receive_draft : send_draft)->device, options.stream,
      tenant);
  return submit_pair(std::move(send_draft), std::move(receive_draft), Side::receive, Side::send,
                     std::move(preparation));
}

Operation* Transfers::submit_pair(Draft<TransferOperation> send_draft,
                                  Draft<TransferOperation> receive_draft, Side face, Side gated,
                                  Preparation preparation) {
  scheduler_.prefetch_for(*send_draft);
  scheduler_.prefetch_for(*receive_draft);
  TransferOperation& send = *send_draft.release();
  TransferOperation& receive = *receive_draft.release();
  TransferOperation& result = face == Side::send ? send : receive;
  result.share();
  send.of_copy = receive.of_copy = true;
  send.face = receive.face = &result;
  Tenant* const tenant = preparation.tenant;
  Preparation ungated{{nullptr, {&store_}}, {}, tenant};

  Section section(scheduler_);
  Failure failure =
      section.admission().wait_for_room(section, send, tenant, send.deadline, [] { return false; });
  if (!failure) failure = section.unusable(receive.device);
  if (!failure) failure = section.refusal(send, preparation.failure);
  if (!failure) failure = plan(section, send, receive);
  section.enter(send, failure, gated == Side::send ? preparation : ungated);
  section.enter(receive, failure, preparation);
  if (!failure) section.graph().pair(receive, send);
  set_deadline(section, result);
  return &result;
}

Failure Transfers::plan(Section& section, TransferOperation& one, TransferOperation& other) {
  TransferOperation& send = one.side == Side::send ? one : other;
  TransferOperation& receive = one.side == Side::send ? other : one;
  transfer::RouteChoice choice;
  if (Failure refusal = coordinator_.choose(send, receive, shares_bytes(send, receive), choice))
    return refusal;
  if (Failure refusal = send.plan(receive, choice)) return refusal;
  if (send.without_kernels != nullptr &&
      fallbacks_.is_new(send.device_index, receive.device_index, send.without_kernels)) {
    section.warn(
        fmt::format("scattered views from {} to {} move by the driver's copies, which is slow: {}",
                    send.device.label, receive.device.label, send.without_kernels));
  }
  if (receive.references() > 1) send.fence_wanted = true;
  if (choice.fallback &&
      fallbacks_.is_new(send.device_index, receive.device_index, choice.reason)) {
    section.warn(fmt::format("transfers from {} to {} are staged through the host: {}",
                             send.device.label, receive.device.label, choice.reason));
  }
  return {};
}

void Transfers::set_deadline(Section& section, TransferOperation& half) {
  section.graph().run();  // Most that have their partner start at once, and need none.
  if ((half.stage_reached == Stage::held || half.is_external) && !half.failure)
    coordinator_.deadlines().set(half);
}

Operation* Transfers::submit_to_peer(Draft<PeerOperation> draft, Preparation preparation) {
  PeerOperation& operation = *draft;
  transfer::PeerTransfer& half = *operation.peer_transfer;
  transfer::PeerPtr peer = peers_.find(half.peer, half.space);
  std::shared_ptr<transfer::Connection> connection;
  if (peer && !operation.is_message && !preparation.failure)
    attempt_step(preparation, [&] { connection = peer->prepare(half); });
  half.find_segments = {};
  {
    Section section(scheduler_);
    scheduler::Admission& admission = section.admission();
    bool met_limit = false;
    Failure failure =
        admission.wait_for_room(section, operation, preparation.tenant, operation.deadline, [&] {
          met_limit = true;
          return peer && peer->is_awaited(half);
        });
    // It may have been added anew meanwhile.
    if (transfer::PeerPtr found = met_limit ? peers_.find(half.peer, half.space) : peer;
        found != peer) {
      peer = std::move(found);
      connection = nullptr;
    }
    if (!peer && !admission.is_closed()) transfer::raise_unknown_peer(half.peer);
    half.only_if_awaited = failure && failure->code() == Errc::resource_limit &&
                           half.side == Side::send && !half.is_message && !half.access && peer &&
                           peer->is_responsive();
    if (half.only_if_awaited) failure = nullptr;
    if (!failure)
      failure = operation.is_message ? admission.closure()
                                     : section.refusal(operation, preparation.failure);
    if (!admission.is_closed()) {
      half.owner = &operation;
      peer->offer(operation.peer_transfer, failure);
      operation.peer = peer;
      operation.retain();  // Until `take_ended`.
    }
    operation.retain();
    flushed_by_caller_ = peer.get();
    section.enter(*draft.release(), failure, preparation);
    set_deadline(section, operation);
    if (operation.peer && is_held_back(operation)) peer->hold_back(half);
    flushed_by_caller_ = nullptr;
  }
  // Only now, so that a send that can start at once crosses in one piece.
  if (peer) peer->commit(operation.peer_transfer, connection);
  return &operation;
}

Operation* Transfers::submit_to_any(Draft<PeerOperation> draft, Preparation preparation) {
  peers_.start();
  PeerOperation& operation = publish(draft);
  const transfer::PeerTransferPtr& half = operation.peer_transfer;
  operation.is_from_any = true;
  Section section(scheduler_);
  Failure failure =
      section.admission().wait_for_room(section, operation, preparation.tenant, operation.deadline,
                                        [&] { return peers_.any_awaits(*half); });
  if (!failure) failure = section.admission().closure();
  section.enter(operation, failure, preparation);
  if (failure) return &operation;
  half->owner = &operation;
  operation.retain();  // Until `take_ended`.
  if (const transfer::PeerPtr sender = peers_.offer_to_any(half)) flush_later(section, sender);
  set_deadline(section, operation);
  return &operation;
}

void Transfers::flush_later(Section& section, const transfer::PeerPtr& peer) const {
  if (peer.get() != flushed_by_caller_) section.defer([peer] { peer->flush(); });
}

bool Transfers::abort_at_peer(Section& section, const PeerOperation& half,
                              const Failure& cause) const {
  if (half.is_from_any) return peers_.abort_any(half.peer_transfer, cause);
  if (!half.peer || !half.peer->abort(*half.peer_transfer, cause)) return false;
  flush_later(section, half.peer);
  return true;
}

// One that is still held has not been made ready, so it can only have failed.
void Transfers::take_ended(std::span<const transfer::PeerTransferPtr> ended) {
  Section section(scheduler_);
  scheduler::Graph& graph = section.graph();
  for (const transfer::PeerTransferPtr& half : ended) {
    if (&half != &ended.back()) scheduler::OperationStore::prefetch((&half)[1]->owner);
    auto& operation = *static_cast<PeerOperation*>(half->owner);
    operation.peer = nullptr;
    coordinator_.deadlines().clear(operation);
    if (half->outcome && !operation.failure) graph.fail(operation, half->outcome);
    if (operation.stage_reached != Stage::held) {
      if (trace_) trace_.end(operation.trace_range);
      graph.finished(operation);
    }
    section.release(operation);
    graph.run();
  }
  section.admission().notify();
}

void Transfers::on_start(Section& section, Operation& operation) {
  if (PeerOperation* const remote = PeerOperation::of(operation)) {
    if (trace_) remote->trace_range = trace_.start(operation.full_name());
    if (--remote->peer_transfer->gates > 0 || remote->is_from_any) return;
    remote->peer->ready(*remote->peer_transfer);
    return flush_later(section, remote->peer);
  }
  // Whatever comes of the copy, a parked stream must be let go in time.
  for (Operation* half : {&operation, operation.partner}) {
    if (!half->is_parked_on) coordinator_.deadlines().clear(static_cast<TransferOperation&>(*half));
  }
}

void Transfers::on_release(Operation& operation) {
  auto& half = static_cast<TransferOperation&>(operation);
  coordinator_.deadlines().clear(half);
  half.release_streams();
}

void Transfers::on_failed(Section& section, Operation& operation, const Failure& cause) {
  coordinator_.withdraw(static_cast<TransferOperation&>(operation), cause);
  if (PeerOperation* const remote = PeerOperation::of(operation))
    abort_at_peer(section, *remote, cause);
}

void Transfers::on_succeeded(Operation& operation) {
  const auto& half = static_cast<TransferOperation&>(operation);
  bytes_moved_[static_cast<std::size_t>(half.choice.route)] += half.view.size();
}

void Transfers::add_to(Stats& stats) {
  {
    const Section section(scheduler_);
    const auto by = [&](Route route) { return bytes_moved_[static_cast<std::size_t>(route)]; };
    stats.direct_bytes = by(Route::direct);
    stats.staged_bytes = by(Route::staged);
    stats.tcp_bytes = by(Route::tcp);
    stats.ipc_bytes = by(Route::ipc);
    stats.ucx_bytes = by(Route::ucx);
    stats.failed_turns = coordinator_.failed_turns();
  }
  peers_.add_to(stats);
}

void Transfers::forget(std::uint64_t id, std::string_view peer, std::uint64_t space) {
  peers_.forget(id, peer, space);
  if (!peers_.is_self(peer)) return;
  const Section section(scheduler_);
  coordinator_.matcher(space).forget(id);
}

bool Transfers::end_space(std::uint64_t space, bool keep_messages) {
  const bool messages_stay = peers_.end_space(space, keep_messages);
  const Section section(scheduler_);
  coordinator_.end_space(space);
  return messages_stay;
}

}  // namespace peerlane::runtime
