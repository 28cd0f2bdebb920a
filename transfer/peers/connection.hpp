#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "transfer/peers/session.hpp"

namespace peerlane::transfer {

/// Carries a session over sockets, which is the `tcp` route. Guarded by the hub's mutex.
///
/// One socket has the frames and small transfers, so that nothing large holds them up; the others,
/// its lanes, share the chunks of large ones. Every byte passes through pinned memory, so no socket
/// ever holds a user's, and a half can end without waiting for its peer.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// What the two ends have agreed on.
  struct Terms {
    std::uint64_t chunk_bytes = 0;
    std::chrono::nanoseconds beat{};     ///< How often each says that it lives.
    std::chrono::nanoseconds silence{};  ///< How long this one bears with the other.
  };
  struct Events {
    std::function<void()> on_first_frame;
    /// The last word. The session is the owner's to end.
    std::function<void(const Failure&)> on_lost;
  };

  static constexpr std::size_t most_lanes = 16;

  static std::uint64_t chunk_bytes(const Limits& limits) noexcept;

  Connection(Hub& hub, std::shared_ptr<Session> session, Terms terms, Events events);

  void start(net::SocketPtr socket);
  void add_lane(net::SocketPtr socket);
  /// After anything that may have given the session something to send.
  void flush();
  [[nodiscard]] bool is_flushed() const noexcept;
  /// Closes the sockets, without an event.
  void close();
  /// For a socket but the first, or a write: what has arrived on the first is still read for a
  /// while.
  void fail_soon(const Failure& cause);

 private:
  /// Pinned memory for one direction of small or of large transfers. It always allows one chunk.
  struct Budget {
    [[nodiscard]] bool allows(std::uint64_t bytes) const noexcept {
      return used == 0 || used + bytes <= most;
    }

    std::uint64_t most = 0;
    std::uint64_t used = 0;
  };
  struct Chunk {
    Frame frame;
    std::shared_ptr<std::byte> memory{};
  };
  struct Line {
    net::SocketPtr socket;
    Chunk in;
    std::string body{};
    bool waits_for_room = false;
    Chunk out{};
    std::string frames{};
    bool is_writing = false;
  };

  /// Makes a callback that takes the mutex and, unless the connection has ended, runs `step`.
  template <class Step>
  net::Done guarded(Step step);
  void fail(const Failure& cause);
  void beat();
  [[nodiscard]] bool is_small(std::uint64_t bytes) const noexcept;
  Line& control() { return lines_.front(); }
  std::shared_ptr<std::byte> take_memory(Budget& budget, std::uint64_t bytes);
  void copy(const ExchangePtr& half, const Chunk& chunk, const std::function<void()>& then);

  // Receiving (connection_in.cpp).
  void read_frame(Line& line);
  void read_body(Line& line);
  void read_chunk(Line& line);
  void land(Line& line, Budget& budget);
  void make_room(Budget& budget, std::uint64_t bytes);
  void read(Line& line, std::span<char> bytes, std::function<void()> then);

  // Sending.
  void start_chunks(std::deque<ExchangePtr>& sends, Budget& budget);
  void write_frames();
  void write_chunks();

  Hub& hub_;
  const std::shared_ptr<Session> session_;
  const Terms terms_;
  Events events_;
  std::list<Line> lines_;
  bool ended_ = false;
  std::chrono::nanoseconds silent_for_{};

  Budget small_in_, large_in_, small_out_, large_out_;
  std::uint64_t small_in_outbox_ = 0;
  std::deque<ExchangePtr> small_sends_;
  std::deque<ExchangePtr> large_sends_;  ///< They take turns, a chunk each.
  std::deque<Chunk> filled_;             ///< Waiting for a lane.
};

template <class Step>
net::Done Connection::guarded(Step step) {
  return [self = shared_from_this(), step = std::move(step)](const Failure& failure) {
    const std::lock_guard lock(self->hub_.mutex);
    if (self->ended_) return;
    if (const Failure broken = attempt([&] { step(failure); })) return self->fail(broken);
    self->flush();
  };
}

}  // namespace peerlane::transfer
