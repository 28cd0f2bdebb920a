// A connection's life, and what it sends.
#include "transfer/peer/connection.hpp"

#include <algorithm>
#include <boost/container/static_vector.hpp>

#include "device/copier.hpp"
#include "memory/host_block.hpp"
#include "memory/host_copy.hpp"
#include "transfer/transports/chunks.hpp"

namespace peerlane::transfer {
namespace {

std::string_view text_of(const std::shared_ptr<std::byte>& memory, std::uint64_t bytes) {
  return {reinterpret_cast<const char*>(memory.get()), bytes};
}

}  // namespace

std::uint64_t Connection::chunk_bytes(const Limits& limits) noexcept {
  return std::clamp<std::uint64_t>(std::bit_floor(limits.staging_bytes / 32), 1 << 10, 2 << 20);
}

Connection::Connection(Hub& hub, std::shared_ptr<Session> session, Terms terms, Events events)
    : hub_(hub), session_(std::move(session)), terms_(terms), events_(std::move(events)) {
  small_in_.max = small_out_.max = hub.limits.staging_bytes / 16;
  large_in_.max = large_out_.max = hub.limits.staging_bytes / 16 * 7;
}

template <class Step>
void Connection::carry_out(Step step) {
  if (ended_) return;
  if (const Failure broken = attempt([&] {
        step();
        advance();
      }))
    fail(broken);
}

net::Done Connection::guarded(net::Done step) {
  return [self = shared_from_this(), step = std::move(step)](const Failure& failure) {
    const std::lock_guard lock(self->hub_.mutex);
    self->carry_out([&] { step(failure); });
  };
}

net::Done Connection::tracked(const PeerTransferPtr& half, std::function<void()> then) {
  ++half->copies_under_way;
  return [self = shared_from_this(), half, then = std::move(then)](const Failure& failure) {
    const std::lock_guard lock(self->hub_.mutex);
    --half->copies_under_way;
    self->hub_.finish_if_quiet(*half);
    self->carry_out([&] {
      if (failure) self->session_->abort(*half, failure);
      then();
    });
  };
}

void Connection::start(net::SocketPtr socket, std::unique_ptr<net::Channel> channel,
                       const Resumption& other) {
  session_->connect(other, terms_.token, channel != nullptr);
  read_frame(lines_.emplace_back(Line{std::move(socket), {}}));
  if ((terms_.features & Frame::ucx) != 0)
    ucx_.emplace(hub_, *this, *session_, terms_.token,
                 std::max<std::chrono::nanoseconds>(terms_.silence, std::chrono::seconds(10)));
  if (channel) {
    ipc_.emplace(hub_, *this, *session_, std::move(channel),
                 [this](const Frame& frame, std::string_view body) { handle(frame, body); });
    hub_.ipc->poller.add(ipc_->channel(),
                         [self = shared_from_this()](bool woken) { return self->serve(woken); });
  }
  beat();
  flush();
}

Poller::Served Connection::serve(bool woken) {
  Poller::Served served;
  hub_.run_and_report([&] {
    carry_out([&] { ipc_->read(); });
    if (woken) served.is_open = ipc_->channel().socket().drain();
    served.under_way = hub_.draining;
  });
  return served;
}

void Connection::tend() {
  ipc_->channel().tend();
  if (ipc_->channel().has_news()) serve(false);
}

void Connection::add_data_socket(net::SocketPtr socket) {
  if (ended_ || lines_.size() > max_data_sockets) return socket->close();
  read_frame(lines_.emplace_back(Line{std::move(socket), {}}));
  flush();
}

void Connection::beat() {
  if (socket_frames().empty()) socket_frames() = Frame{}.text();
  owes_heartbeats_ = true;
  // A nudge is lost if the kernel refuses it, and no second one would come.
  if (ipc_ && ipc_->channel().has_news()) hub_.ipc->poller.wake();
  hub_.network->after(terms_.beat, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    self->guarded([&](const Failure&) {
      self->check_liveness();
      self->beat();
    })({});
  });
}

void Connection::check_liveness() {
  boost::container::static_vector<Liveness::Sample, max_data_sockets + 1> samples;
  for (const Line& line : lines_) {
    samples.push_back(
        {line.socket->read_progress(), line.waits_for_room,
         liveness_.is_quiet() ? line.socket->unacknowledged_for() : std::chrono::nanoseconds{}});
  }
  const bool was_silent = liveness_.is_silent();
  liveness_.check({samples.data(), samples.size()}, lines_.size() == 1 && !filled_.empty());
  if (liveness_.is_silent() != was_silent) events_.on_silence(!was_silent);
}

void Connection::end_silence() {
  if (!liveness_.is_silent()) return;
  liveness_.note_frame();
  events_.on_silence(false);
}

void Connection::close() {
  if (std::exchange(ended_, true)) return;
  if (ipc_) {
    hub_.ipc->poller.remove(ipc_->channel());
    ipc_->close();
  }
  if (ucx_) ucx_->close();
  for (const Line& line : lines_) line.socket->close();
  small_sends_.clear();
  large_sends_.clear();
  filled_.clear();
}

void Connection::fail(const Failure& cause) {
  close();
  std::exchange(events_, {}).on_lost(cause);
}

void Connection::fail_soon(const Failure& cause) {
  hub_.network->after(std::chrono::milliseconds(500), [weak = weak_from_this(), cause] {
    if (const auto self = weak.lock())
      self->guarded([](const Failure& failure) { raise(failure); })(cause);
  });
}

bool Connection::is_small(std::uint64_t bytes) const noexcept {
  return bytes <= std::min<std::uint64_t>(terms_.chunk_bytes, 64 << 10);
}

bool Connection::is_flushed() const noexcept {
  return ended_ ||
         (session_->outbox.empty() && !lines_.front().is_writing && (!ipc_ || ipc_->is_flushed()));
}

void Connection::take_memory(Chunk& chunk, Budget& budget) {
  const std::uint64_t bytes = chunk.frame.length;
  if (bytes == 0) return;
  if (chunk.on_device)
    chunk.memory = memory::hold(hub_.device_staging, hub_.device_staging->allocate(bytes));
  chunk.on_device = chunk.memory != nullptr;
  if (!chunk.memory) chunk.memory = memory::hold(hub_.staging, hub_.staging->allocate(bytes));
  if (!chunk.memory)
    raise(Errc::out_of_memory, "{} bytes cannot be pinned for staging; free host memory", bytes);
  budget.used += bytes;
}

/// Copies between a chunk and its place in the half's view, as `tracked` says.
void Connection::copy(const PeerTransferPtr& half, const Chunk& chunk,
                      const std::function<void()>& then) {
  net::Done done = tracked(half, [then, kept = chunk.memory] { then(); });
  const Selection part = half->view.part(chunk.frame.first, chunk.frame.length);
  const Address start = address_of(chunk.memory.get());
  const Selection packed{{start, start + part.size()}};
  const bool sends = half->side == Side::send;
  const Selection& to = sends ? packed : part;
  const Selection& from = sends ? part : packed;
  device::DeviceServer& server = *half->server;
  if (chunk.on_device)
    return server.move({to, from, half->ends(), server.copier.plan(to, from, half->ends()),
                        &half->is_over, std::move(done)});
  if (half->reach != backend::Reach::host && part.size() > 0)
    return server.copy(sends ? device::Direction::download : device::Direction::upload, part, start,
                       std::move(done));
  hub_.network->post([to, from, done = std::move(done)] {
    memory::copy_now(to, from);
    done({});
  });
}

// Its caller may be using the session, so the loss must wait.
void Connection::flush() {
  if (const Failure broken = attempt([&] { advance(); }))
    hub_.network->post(
        [lose = guarded([](const Failure& cause) { raise(cause); }), broken] { lose(broken); });
}

void Connection::advance() {
  if (ended_) return;
  while (!session_->undecided.empty()) {
    for (const PeerTransferPtr& receive : std::exchange(session_->undecided, {})) choose(receive);
  }
  for (PeerTransferPtr& send : std::exchange(session_->cleared, {})) start_send(std::move(send));
  start_chunks(small_sends_, small_out_);
  start_chunks(large_sends_, large_out_);
  if (ipc_) {
    ipc_->exporter().flush();
    ipc_->write();
  }
  write_frames();
  write_chunks();
}

RouteReason Connection::why_sockets() {
  return control().socket->remote().is_unix() ? RouteReason::behind_unix : RouteReason::behind_tcp;
}

void Connection::choose(const PeerTransferPtr& receive) {
  if (receive->session == nullptr) return;
  const Route wanted = receive->insisted.value_or(route());
  if (wanted == Route::ipc)
    return ipc_ ? ipc_->puller().advance(receive)
                : session_->receives.go(*receive, RouteReason::apart);
  if (wanted == Route::ucx)
    return ucx_ ? ucx_->choose(receive) : session_->receives.go(*receive, RouteReason::without_ucx);
  const bool wanted_ipc = (terms_.features & Frame::ipc) != 0;
  if (wanted_ipc && receive->insisted)
    return session_->receives.go(*receive, RouteReason::asked_for_tcp);
  session_->receives.go(*receive, wanted_ipc && control().socket->remote().is_local()
                                      ? RouteReason::apart
                                      : why_sockets());
}

void Connection::fall_back(const PeerTransferPtr& receive, RouteReason why) {
  has_rdma() && !receive->insisted ? ucx_->choose(receive) : session_->receives.go(*receive, why);
}

void Connection::fail_by_ucx(const Failure& cause) {
  events_.on_ucx_failed();
  fail_soon(cause);
}

void Connection::start_send(PeerTransferPtr send) {
  if (send->session == nullptr) return;
  RouteChoice& choice = *send->choice;
  require_frame(choice.route == Route::tcp ||
                    (choice.route == Route::ipc ? ipc_.has_value() : ucx_ && ucx_->is_connected()),
                "the route {}, which the two do not have", to_string(choice.route));
  // The wire does not tell these two reasons apart.
  if (choice.reason == RouteChoice::of(RouteReason::behind_tcp).reason)
    choice.reason = RouteChoice::of(why_sockets()).reason;
  if (choice.route != Route::ipc) {
    (is_small(send->view.size()) ? small_sends_ : large_sends_).push_back(std::move(send));
  } else if (choice.relayed) {
    ipc_->exporter().relay(std::move(send));
  }
}

void Connection::start_chunks(std::deque<PeerTransferPtr>& sends, Budget& budget) {
  round_robin(
      sends, terms_.chunk_bytes, [&](std::uint64_t bytes) { return budget.allows(bytes); },
      [&](const PeerTransferPtr& send, std::uint64_t offset, std::uint64_t bytes) {
        Chunk chunk{{.type = Frame::Type::data,
                     .length = static_cast<std::uint32_t>(bytes),
                     .serial = send->serial,
                     .first = offset}};
        chunk.on_device =
            bytes > 0 && send->choice->route == Route::ucx && ucx_->stages_on_device(*send);
        if (const Failure failure = attempt([&] { take_memory(chunk, budget); }))
          return session_->abort(*send, failure);
        copy(send, chunk, [this, send, chunk, &budget] { send_chunk(*send, chunk, budget); });
      });
}

void Connection::send_chunk(const PeerTransfer& send, const Chunk& chunk, Budget& budget) {
  const std::uint64_t bytes = chunk.frame.length;
  if (send.session == nullptr) {
    budget.used -= bytes;
  } else if (send.choice->route == Route::ucx) {
    session_->send_frame({.type = Frame::Type::ucx_data,
                          .kind = &budget == &large_out_ ? std::uint8_t{1} : std::uint8_t{0},
                          .serial = send.serial,
                          .first = chunk.frame.first,
                          .second = bytes});
    ucx_->send(++ucx_sent_, {chunk.memory, bytes},
               guarded([this, &budget, bytes](const Failure& failure) {
                 if (failure) return fail_by_ucx(failure);
                 budget.used -= bytes;
               }));
  } else if (&budget == &large_out_) {
    filled_.push_back(chunk);
  } else {
    socket_frames().append(chunk.frame.text()).append(text_of(chunk.memory, bytes));
    small_in_outbox_ += bytes;
  }
}

void Connection::write_frames() {
  Line& line = control();
  if (line.is_writing || socket_frames().empty()) return;
  line.is_writing = true;
  line.frames = std::exchange(socket_frames(), {});
  line.socket->write(
      line.frames, {},
      guarded([this, &line, bytes = std::exchange(small_in_outbox_, 0)](const Failure& failure) {
        if (failure) return fail_soon(failure);
        line.is_writing = false;
        small_out_.used -= bytes;
      }));
}

// An idle data socket's `out` is a heartbeat.
void Connection::write_chunks() {
  const bool beats = std::exchange(owes_heartbeats_, false);
  for (auto socket = std::next(lines_.begin());
       socket != lines_.end() && (beats || !filled_.empty()); ++socket) {
    if (socket->is_writing) continue;
    Line& line = *socket;
    line.is_writing = true;
    if (!filled_.empty()) {
      line.out = std::move(filled_.front());
      filled_.pop_front();
    }
    line.socket->write(line.out.frame.text(), text_of(line.out.memory, line.out.frame.length),
                       guarded([this, &line](const Failure& failure) {
                         if (failure) return fail_soon(failure);
                         line.is_writing = false;
                         large_out_.used -= std::exchange(line.out, {}).frame.length;
                       }));
  }
}

}  // namespace peerlane::transfer
