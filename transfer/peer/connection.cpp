#include "transfer/peer/connection.hpp"

#include <algorithm>

#include "transfer/peer/peer.hpp"
#include "transfer/transports/stage.hpp"

namespace peerlane::transfer {
namespace {

/// Takes all that are not over, also those that `take` adds. The list keeps its memory.
template <class Take>
void take_all(std::vector<PeerTransferPtr>& list, Take take) {
  // NOLINTNEXTLINE(modernize-loop-convert): it may grow
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (PeerTransferPtr half = std::move(list[i]); half && half->session != nullptr) take(half);
  }
  list.clear();
}

}  // namespace

Connection::Connection(Peer& peer, const Terms& agreed, net::SocketPtr control_socket,
                       std::unique_ptr<net::Channel> channel, Events events)
    : Link(peer.context, peer.session, agreed),
      peer_(peer.shared_from_this()),
      events_(std::move(events)),
      control_(std::move(control_socket)),
      data_sockets_(*this, {events_.dial_data_sockets, [this] { end_silence(); },
                            std::bind_front(&Connection::take_bulk, this)}) {
  if (channel) channel_.emplace(std::move(channel));
  transports_ = context.transports.open(*this);
}

template <class Step>
void Connection::guard(Step step) {
  if (ended_) return;
  const Failure broken = attempt(step);
  if (!broken) return;
  close();
  std::exchange(events_, {}).on_lost(broken);
}

template <class Step>
void Connection::carry_out(Step step) {
  guard([&] {
    step();
    advance();
  });
}

net::Done Connection::guarded(net::Done step) {
  return [self = shared_from_this(), step = std::move(step)](const Failure& failure) {
    const Peer::Lock lock(*self->peer_);
    self->carry_out([&] { step(failure); });
  };
}

// The copies of a round end together, and then take the lock and the channel only once.
net::Done Connection::tracked(const PeerTransferPtr& half, std::function<void()> then) {
  ++half->copies_under_way;
  return [self = shared_from_this(),
          copy = EndedCopy{half, std::move(then), {}}](const Failure& failure) mutable {
    copy.failure = failure;
    if (!Poller::is_in_round()) return self->take_ended({&copy, 1});
    if (self->ended_copies_.empty()) {
      self->context.poller.after_round(
          [self] { self->take_ended(std::exchange(self->ended_copies_, {})); });
    }
    self->ended_copies_.push_back(std::move(copy));
  };
}

void Connection::take_ended(std::span<const EndedCopy> copies) {
  const Peer::Lock lock(
      *peer_, Poller::is_in_round() ? Peer::Lock::reports_here : Peer::Lock::reports_later);
  // Before any half ends below, or it would be listed twice.
  for (const EndedCopy& copy : copies) {
    if (--copy.half->copies_under_way == 0 && copy.half->session == nullptr)
      session.ended.push_back(copy.half);
  }
  for (const EndedCopy& copy : copies) {
    PeerTransfer& half = *copy.half;
    if (half.session == nullptr && !half.outcome) half.outcome = copy.failure;
    guard([&] {
      if (copy.failure) session.abort(half, copy.failure);
      copy.then();
    });
  }
  carry_out([] {});
}

void Connection::start(const Resumption& other) {
  for (const auto& transport : transports_) transport->greet();
  session.serving.on_use = [this](const ExposurePtr& exposure) {
    for (const auto& transport : transports_) transport->share(exposure);
  };
  session.connect(other, terms.token, has_channel());
  const auto serve_it = [self = shared_from_this()](bool woken) { return self->serve(woken); };
  if (const Failure refusal =
          channel_ ? attempt([&] { context.poller.add(channel_->rings(), serve_it); }) : nullptr)
    fail_soon(refusal);
  beat();
  flush();
}

void Connection::add_data_socket(net::SocketPtr socket, const net::Done& on_abandoned) {
  ended_ ? socket->close() : data_sockets_.add(std::move(socket), on_abandoned);
}

void Connection::close() {
  if (std::exchange(ended_, true)) return;
  session.serving.on_use = {};
  if (channel_) context.poller.remove(channel_->rings());
  for (const auto& transport : transports_) transport->close();
  control_->close();
  data_sockets_.close();
}

// What has arrived on the control socket is still read for a while.
void Connection::fail_soon(const Failure& cause) {
  context.network->after(std::chrono::milliseconds(500), [weak = weak_from_this(), cause] {
    if (const auto self = weak.lock())
      self->guarded([](const Failure& failure) { raise(failure); })(cause);
  });
}

Poller::Served Connection::serve(bool woken) {
  const Peer::Lock lock(*peer_, Peer::Lock::reports_here);
  carry_out([&] { read_channel(); });
  return {!woken || channel_->rings().socket().drain(), session.under_way()};
}

void Connection::tend(Time now) {
  if (!channel_) {
    if (const std::string_view bytes = flood_.take(); !bytes.empty())
      carry_out([&] { take_frames_of(bytes); });
    return;
  }
  if (session.under_way() >= Poller::flood) channel_->rings().lease.renew(now);
  if (channel_->rings().has_news()) carry_out([&] { read_channel(); });
}

bool Connection::locked(bool is_fresh, const std::function<void()>& look) {
  const Peer::Lock lock(*peer_, Peer::Lock::reports_here);
  if (is_fresh) tend(Clock::now());
  if (!ended_) look();
  return !ended_;
}

// A peer that runs answers within microseconds. One that is paused must not hold each call up.
bool Connection::gives_up(std::chrono::nanoseconds waited) {
  return is_slow_ |= waited > std::chrono::milliseconds(250);
}

bool Connection::await(const std::function<bool()>& look) {
  bool has_all = false;
  bool must_end = false;
  std::chrono::nanoseconds waited{};
  for (Spinner spinner; !has_all && !must_end; waited = spinner.pause()) {
    if (!locked(true, [&] { must_end = !(has_all = look()) && gives_up(waited); })) break;
  }
  return has_all;
}

void Connection::prepare(PeerTransfer& half) {
  for (const auto& transport : transports_) {
    if ((!half.insisted || half.insisted == transport->route()) && transport->prepare(half)) return;
  }
}

bool Connection::commit(const PeerTransferPtr& half) {
  // A probe may lie behind work of the application's that waits for this very call.
  constexpr std::chrono::seconds max_own_work{5};
  std::chrono::nanoseconds waited{};
  std::chrono::nanoseconds at_work_until{};
  Transport::Rest rest;
  bool is_sent = false;
  bool is_flood = false;
  std::chrono::microseconds span{};
  for (Spinner spinner;; waited = spinner.pause()) {
    const Time now = Clock::now();
    {
      const Peer::Lock lock(*peer_, Peer::Lock::reports_here);
      if (waited == waited.zero()) flush();
      tend(now);
      if (rest.is_at_work) at_work_until = waited;
      const bool must_end = gives_up(waited - at_work_until) || waited > max_own_work ||
                            (waited > waited.zero() && now >= half->deadline);
      rest = {};
      if (half->session != nullptr && !ended_) {
        carry_out([&] {
          for (auto each = transports_.begin(); each != transports_.end() && rest.is_done; ++each)
            rest = (*each)->commit(half, must_end);
          if (rest.is_done) reserve_for_stage(*this, *half);
        });
      }
      half->is_in_call = !rest.is_done;
      is_sent = !ended_ && session.outbox.empty();
      if (!channel_ && rest.is_done) flood_.note_call(session.sends.open_count(), now);
      is_flood = session.under_way() >= Poller::flood || flood_.is_on(now);
      span = flood_.span();
    }
    if (rest.is_done) {
      if (is_flood && !half->is_message) context.poller.stand_in(now, span);
      return is_sent;
    }
    if (rest.job) rest.job();
  }
}

void Connection::unshare(std::uint64_t exposure) {
  for (const auto& transport : transports_) transport->unshare(exposure);
}

void Connection::trim() {
  carry_out([&] {
    for (const auto& transport : transports_) transport->trim();
  });
}

void Connection::beat() {
  if (control_frames().empty()) std::string(Frame{}.text()).swap(control_frames());
  writer_.shrink();
  data_sockets_.beat(!liveness_.is_quiet());
  // A nudge is lost if the kernel refuses it, and no second one would come.
  if (channel_ && channel_->rings().has_news()) context.poller.warm_up(channel_->rings());
  if (channel_) channel_->rings().shrink_if_idle();
  context.network->after(terms.beat, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    self->guarded([&](const Failure&) {
      self->check_liveness();
      self->beat();
    })({});
  });
}

void Connection::check_liveness() {
  std::vector samples{sample_of(*control_, !is_reading_, liveness_.is_quiet())};
  data_sockets_.sample(samples, liveness_.is_quiet());
  const bool was_silent = liveness_.is_silent();
  liveness_.check(samples, data_sockets_.are_lacking());
  if (liveness_.is_silent() != was_silent) events_.on_silence(!was_silent);
}

void Connection::end_silence() {
  if (!liveness_.is_silent()) return;
  liveness_.note_frame();
  events_.on_silence(false);
}

bool Connection::is_flushed() const noexcept {
  return ended_ ||
         (session.outbox.empty() && !writer_.is_writing() && (!channel_ || channel_->is_flushed()));
}

// Its caller may be using the session, so the loss must wait.
void Connection::flush() {
  if (broken_) return;
  broken_ = attempt([&] { advance(); });
  if (broken_) context.network->post([lose = guarded([](const Failure&) {})] { lose({}); });
}

void Connection::advance() {
  assert(HotLocks::holds(HotLock::peer) && !HotLocks::holds(HotLock::scheduler));
  if (ended_) return;
  if (broken_) raise(broken_);
  take_all(session.accessing, [&](const PeerTransferPtr& half) {
    const Access::Phase phase = half->access->phase;
    const auto maps = [&](const auto& transport) { return transport->map(half); };
    if (phase == Access::Phase::declined ||
        (phase == Access::Phase::posted && std::ranges::none_of(transports_, maps)))
      session.accesses.decline(*half);
  });
  take_all(session.unstaged, [&](const PeerTransferPtr& send) { fill_stage(*this, send); });
  take_all(session.paired, [&](const PeerTransferPtr& half) {
    for (const auto& transport : transports_) {
      if (half->session != nullptr) transport->take_paired(half);
    }
  });
  choose_routes();
  take_all(session.cleared, [&](PeerTransferPtr& send) {
    if (!send->choice) return;
    Transport& transport = **transport_of(send->choice->route);
    transport.start(std::move(send));
  });
  take_all(session.uncleared, [&](const PeerTransferPtr& send) {
    const auto transport = transport_of(send->insisted.value_or(route()));
    if (!send->choice && transport != transports_.end()) (*transport)->send_eagerly(send);
  });
  for (const auto& transport : transports_) transport->flush();
  data_sockets_.flush();
  if (channel_) channel_->write(session.outbox);
  writer_.write(control_frames());
  if (!is_reading_ && std::ranges::none_of(transports_, &Transport::is_congested)) read_control();
}

void Connection::choose_routes() {
  take_all(session.undecided,
           [&](const PeerTransferPtr& receive) { choose(receive, transports_.begin(), {}); });
}

Route Connection::route() const noexcept {
  return (*std::ranges::find_if(transports_, &Transport::is_default))->route();
}

Connection::TransportList::iterator Connection::transport_of(Route wanted) {
  return std::ranges::find(transports_, wanted, &Transport::route);
}

void Connection::choose(const PeerTransferPtr& receive, TransportList::iterator first,
                        std::optional<RouteReason> reason) {
  for (; first != transports_.end(); ++first) {
    if ((!receive->insisted || receive->insisted == (*first)->route()) &&
        (*first)->serve(receive, reason))
      return;
  }
  session.receives.go(*receive, *reason);  // It insists on a route that cannot be had, and fails.
}

void Connection::decline(Route by, const PeerTransferPtr& receive, RouteReason reason) {
  choose(receive, std::next(transport_of(by)), reason);
}

void Connection::read_control() {
  control_->read_some([self = shared_from_this()](const Failure& failure, std::string_view bytes) {
    self->flood_.offer(bytes);
    const Peer::Lock lock(*self->peer_, Peer::Lock::reports_here);
    const std::string_view left = self->flood_.take();
    self->carry_out([&] { self->take_control(failure, left); });
  });
  is_reading_ = true;
}

void Connection::take_control(const Failure& failure, std::string_view bytes) {
  is_reading_ = false;
  // Its last frames tell how its halves have ended.
  if (failure && channel_) read_channel();
  if (failure) raise(failure);
  take_frames_of(bytes);
}

void Connection::take_frames_of(std::string_view bytes) {
  reader_.take(bytes, [this](const Frame& frame, std::string_view body) {
    require_frame(!channel_ || frame.type == Frame::Type::heartbeat ||
                      frame.type == Frame::Type::data || frame.type >= Frame::first_optional,
                  "a frame of type {} outside shared memory", static_cast<int>(frame.type));
    require_frame(frame.type != Frame::Type::give, "a `give` on a socket");
    handle(frame, body);
  });
}

void Connection::take_bulk(const Frame& frame, const Transport::ReadBody& read) {
  require_frame(std::ranges::any_of(
                    transports_, [&](const auto& each) { return each->handle_bulk(frame, read); }),
                "data that no transport takes");
}

void Connection::read_channel() {
  channel_->read([this](const Frame& frame, std::string_view body) { handle(frame, body); });
}

void Connection::handle(const Frame& frame, std::string_view body) {
  is_slow_ = false;
  end_silence();
  if (session.handle(frame, body)) return;
  if (frame.type == Frame::Type::reopen) return data_sockets_.open();
  // Bytes that have come with their offer then land at once.
  if (frame.type == Frame::Type::data && !channel_) choose_routes();
  require_frame(frame.type >= Frame::first_optional ||
                    std::ranges::any_of(
                        transports_, [&](const auto& each) { return each->handle(frame, body); }),
                "a frame of type {}", static_cast<int>(frame.type));
}

void Connection::send_small(const Frame& frame, const Selection& bytes,
                            std::function<void()> written) {
  std::string& frames = control_frames();
  frames.append(frame.text());
  bytes.for_each_run([&](Extent run) {
    frames.append(static_cast<const char*>(pointer_to(run.begin)), run.size());
  });
  if (written) writer_.after_next(std::move(written));
}

}  // namespace peerlane::transfer
