#include "transfer/peer/peer.hpp"

namespace peerlane::transfer {

void raise_unknown_peer(std::string_view name) {
  if (name == any_peer)
    raise(Errc::invalid_argument, "only receive_message takes any_peer; name the peer");
  raise(Errc::not_found,
        "this runtime has no peer {}; call add_peer() first, or leave the peer empty to mean this "
        "runtime",
        quote(name));
}

Peer::Lock::Lock(Peer& peer, Reporting reporting) : peer_(peer), reporting_(reporting) {
  HotLocks::taken(HotLock::peer);
  peer.mutex_.lock();
}

Peer::Lock::~Lock() {
  PeerContext& context = peer_.context;
  std::vector<PeerTransferPtr> quiet;
  if (!peer_.session.ended.empty()) {
    quiet.swap(peer_.session.ended);
    // One whose copies are under way comes again with the last of them.
    std::erase_if(quiet, [](const PeerTransferPtr& half) {
      half->seats.clear();
      if (half->transport_state) half->transport_state->stop(half);
      if (half->copies_under_way > 0) {
        if (half->is_over) half->server->drop_abandoned();
        return true;
      }
      half->transport_state.reset();
      half->stage = {};
      half->region.reset();
      half->segments.clear();
      half->exposure.reset();
      return half->owner == nullptr;
    });
    context.unreported += quiet.size();
    if (reporting_ == reports_later && !quiet.empty())
      context.report_later(std::exchange(quiet, {}));
  }
  peer_.mutex_.unlock();
  HotLocks::released(HotLock::peer);
  if (!quiet.empty()) context.report(quiet);
}

Peer::Peer(PeerContext& shared, std::string name, std::uint64_t incarnation_before)
    : context(shared),
      session(shared.own.name, std::move(name), shared.limits, incarnation_before) {
  if (session.peer().empty()) session.connect(session.resumption(), 1, false);
}

PeerPtr Peer::make(PeerContext& shared, std::string name, std::uint64_t space,
                   std::uint64_t incarnation_before) {
  PeerPtr peer(new Peer(shared, std::move(name), incarnation_before));
  peer->session.carrier = peer;
  peer->session.space = space;
  peer->session.inbox = shared.inbox;
  peer->session.exposures = shared.exposures;
  return peer;
}

void Peer::offer(const PeerTransferPtr& half, const Failure& refusal) {
  const Lock lock(*this);
  if (connector.is_closed()) raise_unknown_peer(name());
  session.offer(half, refusal);
  half->carrier = weak_from_this();
  // A message to this runtime arrives in its call, so nothing can stop it on its way.
  if (name().empty()) flush_locked();
  if (!half->awaits_lost_peer) connector.await_return();
}

bool Peer::offer_if_awaited(const PeerTransferPtr& receive) {
  const Lock lock(*this);
  if (connector.is_closed() || !session.receives.is_awaited(*receive)) {
    context.inbox->strike(session, receive->id);
    return false;
  }
  session.offer(receive, {});
  return true;
}

void Peer::ready(PeerTransfer& half) {
  const Lock lock(*this);
  if (half.session != nullptr && !half.is_message) session.open_gate(half);
}

void Peer::hold_back(PeerTransfer& half) {
  const Lock lock(*this);
  if (half.session != nullptr && !half.is_ready) session.hold_back(half);
}

std::shared_ptr<Connection> Peer::prepare(PeerTransfer& half) {
  std::shared_ptr<Connection> connection;
  {
    const Lock lock(*this);
    connection = connector.connection();
  }
  connection ? connection->prepare(half) : context.transports.prepare_unconnected(half);
  return connection;
}

void Peer::commit(const PeerTransferPtr& half, const std::shared_ptr<Connection>& prepared) {
  if (!prepared || !prepared->commit(half)) {
    std::shared_ptr<Connection> newer;
    {
      const Lock lock(*this);
      half->is_in_call = false;
      flush_locked();
      if (half->transport_state && connector.connection() != prepared)
        newer = connector.connection();
    }
    // One that was made during the call may count on it all the same.
    if (newer) newer->commit(half);
  }
  // A message must not wait for the driver.
  if (!half->is_message && half->server->has_steps()) half->server->steps->queue();
}

bool Peer::abort(PeerTransfer& half, const Failure& cause) {
  const Lock lock(*this);
  if (half.session == nullptr) return false;
  session.abort(half, cause);
  return true;
}

std::optional<Time> Peer::wind_up(PeerTransfer& half, const Failure& cause) {
  const Lock lock(*this);
  if (half.session == nullptr || !connector.is_responsive() || !session.wind_up(half, cause))
    return {};
  return Clock::now() + context.own.peer_timeout;
}

bool Peer::is_awaited(const PeerTransfer& half) {
  const Lock lock(*this);
  return half.side == Side::receive && !half.access && session.receives.is_awaited(half);
}

bool Peer::is_responsive() {
  const Lock lock(*this);
  return connector.is_responsive();
}

std::string Peer::waits_for(const PeerTransfer& half) {
  const Lock lock(*this);
  const std::string who = name().empty() ? "this runtime" : quote(name());
  if (!session.is_connected() && !connector.address() && context.cannot_accept)
    return fmt::format("a call from {} [this process is out of descriptors; raise `ulimit -n`]",
                       who);
  if (const Failure& refusal = connector.refusal(); !session.is_connected())
    return fmt::format("a connection with {}{}", who,
                       refusal ? fmt::format(" [{}]", refusal->what()) : "");
  if (connector.connection() && !connector.is_responsive())
    return fmt::format("{}, which is silent and may be paused", who);
  if (half.is_message)
    return half.side == Side::send ? who : fmt::format("a message of id {} from {}", half.id, who);
  if (half.is_look_up() && !half.is_ready)
    return fmt::format("the work that {} had queued on those bytes when it exposed them", who);
  if (half.access) return half.is_ready ? who + ", or the device" : "";
  if (!half.is_paired && half.batch) return fmt::format("the run that {} has begun", who);
  if (!half.is_paired)
    return fmt::format("a {} of id {} on {}", name_of(opposite(half.side)), half.id, who);
  return half.is_ready ? fmt::format("its partner on {}, or the network", who) : "";
}

Failure Peer::loss_behind(std::chrono::nanoseconds waited) {
  const Lock lock(*this);
  return !connector.connection() && waited >= context.own.peer_timeout ? connector.loss() : nullptr;
}

PeerInfo Peer::info() const {
  PeerInfo info{.name = name(),
                .incarnation = session.incarnation(),
                .address = connector.address() ? connector.address()->text() : ""};
  if (connector.connection()) {
    info.state = connector.is_responsive() ? PeerState::connected : PeerState::silent;
    info.route = connector.connection()->route();
    return info;
  }
  if (info.incarnation != 0) info.state = PeerState::lost;
  if (const Failure& reason = connector.refusal() ? connector.refusal() : connector.loss())
    info.reason = reason->what();
  return info;
}

void Peer::flush(Lock::Reporting reporting) {
  const Lock lock(*this, reporting);
  flush_locked();
}

void Peer::flush_locked() {
  std::string& outbox = session.outbox;
  if (name().empty()) {
    for (std::size_t at = 0; at < outbox.size();) {
      Frame frame;
      outbox.copy(frame.bytes().data(), sizeof frame, at);
      const std::string body = outbox.substr(at + sizeof frame, frame.length);
      at += sizeof frame + frame.length;
      session.handle(frame, body);
    }
    return outbox.clear();
  }
  if (!connector.connection()) return;
  connector.connection()->flush();
  // Live halves and messages have limits of their own. This much more is what failed ones have
  // left.
  const Limits& limits = context.limits;
  if (outbox.size() / 256 <= std::max({limits.pending_operations, limits.message_bytes / 64,
                                       limits.staging_bytes / 64, std::uint64_t{1} << 16}))
    return;
  connector.connection()->fail_soon(
      make_failure(Errc::peer_lost, "{} has not taken {} bytes of frames; check that it runs",
                   quote(name()), outbox.size()));
}

void Peer::attend(const std::function<void(Session&)>& use) {
  const Lock lock(*this, Lock::reports_here);
  if (const std::shared_ptr<Connection> connection = connector.connection())
    connection->tend(Clock::now());
  use(session);
  if (!session.outbox.empty()) flush_locked();
}

void Peer::forget(std::uint64_t id) {
  const Lock lock(*this);
  session.forget(id);
  flush_locked();
}

void Peer::note_open(std::uint64_t exposure) {
  const Lock lock(*this);
  session.serving.answer_waiting(exposure);
  flush_locked();
}

void Peer::note_withdrawal(std::uint64_t exposure) {
  const Lock lock(*this);
  session.serving.withdraw(exposure);
  if (connector.connection()) connector.connection()->unshare(exposure);
  flush_locked();
}

void Peer::put_back(std::uint64_t id, std::string_view bytes, std::uint64_t incarnation) {
  if (bytes.size() > Frame::longest_message)
    raise(Errc::invalid_argument, "{} bytes were never a message", bytes.size());
  const Lock lock(*this);
  session.receives.messages.put_back(id, bytes, incarnation);
}

}  // namespace peerlane::transfer
