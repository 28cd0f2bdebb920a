// A connection's life, and what it sends.
#include "transfer/peers/connection.hpp"

#include <algorithm>

#include "memory/host_block.hpp"
#include "memory/host_copy.hpp"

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
  small_in_.most = small_out_.most = hub.limits.staging_bytes / 16;
  large_in_.most = large_out_.most = hub.limits.staging_bytes / 16 * 7;
}

void Connection::start(net::SocketPtr socket) {
  read_frame(lines_.emplace_back(Line{std::move(socket), {}}));
  beat();
  flush();
}

void Connection::add_lane(net::SocketPtr socket) {
  if (ended_ || lines_.size() > most_lanes) return socket->close();
  read_frame(lines_.emplace_back(Line{std::move(socket), {}}));
  flush();
}

// Silence is counted in beats, so that a process that was stopped does not blame its peers.
void Connection::beat() {
  if (session_->outbox.empty()) session_->outbox = Frame{}.text();
  hub_.network->after(terms_.beat, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    self->guarded([&](const Failure&) {
      if (!self->control().waits_for_room) self->silent_for_ += self->terms_.beat;
      if (self->silent_for_ > self->terms_.silence)
        raise(Errc::peer_lost, "it has been silent for {:.3g} s, which is `.peer_timeout`",
              seconds(self->terms_.silence));
      self->beat();
    })({});
  });
}

void Connection::close() {
  ended_ = true;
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
  return ended_ || (session_->outbox.empty() && !lines_.front().is_writing);
}

std::shared_ptr<std::byte> Connection::take_memory(Budget& budget, std::uint64_t bytes) {
  if (bytes == 0) return {};
  auto memory = memory::hold(hub_.staging, hub_.staging->allocate(bytes));
  if (!memory)
    raise(Errc::out_of_memory, "{} bytes cannot be pinned for staging; free host memory", bytes);
  budget.used += bytes;
  return memory;
}

/// Copies between a chunk and its place in the half's view. Unless the connection has ended, it
/// then calls `then`; the half may be over by then.
void Connection::copy(const ExchangePtr& half, const Chunk& chunk,
                      const std::function<void()>& then) {
  ++half->copies_under_way;
  half->reason = control().socket->remote().is_unix()
                     ? "the peer is another runtime, behind a Unix socket"
                     : "the peer is another runtime, behind TCP";
  auto done = [self = shared_from_this(), half, memory = chunk.memory,
               then](const Failure& failure) {
    const std::lock_guard lock(self->hub_.mutex);
    --half->copies_under_way;
    self->hub_.finish_if_quiet(*half);
    if (self->ended_) return;
    if (failure) self->session_->abort(*half, failure);
    then();
    self->flush();
  };
  const Selection part = half->view.part(chunk.frame.first, chunk.frame.length);
  const Address start = address_of(chunk.memory.get());
  const bool sends = half->side == Side::send;
  if (half->endpoint != nullptr && part.size() > 0)
    return half->endpoint->copy(sends ? Endpoint::Direction::download : Endpoint::Direction::upload,
                                part, start, std::move(done));
  hub_.network->post(
      [part, packed = Selection{{start, start + part.size()}}, sends, done = std::move(done)] {
        sends ? memory::copy_now(packed, part) : memory::copy_now(part, packed);
        done({});
      });
}

void Connection::flush() {
  if (ended_) return;
  for (ExchangePtr& send : std::exchange(session_->cleared, {}))
    (is_small(send->view.size()) ? small_sends_ : large_sends_).push_back(std::move(send));
  start_chunks(small_sends_, small_out_);
  start_chunks(large_sends_, large_out_);
  write_frames();
  write_chunks();
}

// An empty transfer has one empty chunk, which says that its sender was ready.
void Connection::start_chunks(std::deque<ExchangePtr>& sends, Budget& budget) {
  while (!sends.empty()) {
    const ExchangePtr send = sends.front();
    const std::uint64_t offset = send->chunks * terms_.chunk_bytes;
    const std::uint64_t bytes = std::min(terms_.chunk_bytes, send->view.size() - offset);
    if (send->session != nullptr && !budget.allows(bytes)) return;
    sends.pop_front();
    if (send->session == nullptr) continue;

    Chunk chunk{{.type = Frame::Type::data,
                 .length = static_cast<std::uint32_t>(bytes),
                 .serial = send->serial,
                 .first = offset}};
    if (const Failure failure = attempt([&] { chunk.memory = take_memory(budget, bytes); })) {
      session_->abort(*send, failure);
      continue;
    }
    ++send->chunks;
    if (offset + bytes < send->view.size()) sends.push_back(send);
    copy(send, chunk, [this, send, chunk, &budget] {
      if (send->session == nullptr) {
        budget.used -= chunk.frame.length;
      } else if (&budget == &large_out_) {
        filled_.push_back(chunk);
      } else {
        session_->outbox.append(chunk.frame.text())
            .append(text_of(chunk.memory, chunk.frame.length));
        small_in_outbox_ += chunk.frame.length;
      }
    });
  }
}

void Connection::write_frames() {
  Line& line = control();
  if (line.is_writing || session_->outbox.empty()) return;
  line.is_writing = true;
  line.frames = std::exchange(session_->outbox, {});
  line.socket->write(
      line.frames, {},
      guarded([this, &line, bytes = std::exchange(small_in_outbox_, 0)](const Failure& failure) {
        if (failure) return fail_soon(failure);
        line.is_writing = false;
        small_out_.used -= bytes;
      }));
}

void Connection::write_chunks() {
  for (auto lane = std::next(lines_.begin()); lane != lines_.end() && !filled_.empty(); ++lane) {
    if (lane->is_writing) continue;
    Line& line = *lane;
    line.is_writing = true;
    line.out = std::move(filled_.front());
    filled_.pop_front();
    line.socket->write(line.out.frame.text(), text_of(line.out.memory, line.out.frame.length),
                       guarded([this, &line](const Failure& failure) {
                         if (failure) return fail_soon(failure);
                         line.is_writing = false;
                         large_out_.used -= std::exchange(line.out, {}).frame.length;
                       }));
  }
}

}  // namespace peerlane::transfer
