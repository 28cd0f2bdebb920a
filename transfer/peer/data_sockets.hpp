#pragma once

#include <deque>
#include <list>
#include <vector>

#include "transfer/peer/liveness.hpp"
#include "transfer/peer/transport.hpp"

namespace peerlane::transfer {

/// Only of a connection that `is_quiet` is the kernel asked.
inline Liveness::Sample sample_of(net::Socket& socket, bool is_held, bool is_quiet) {
  return {socket.read_progress(), is_held,
          is_quiet ? socket.unacknowledged_for() : std::chrono::nanoseconds{}};
}

/// The sockets that share a connection's large bodies. The end that dialled opens them when they
/// are needed, and retires them when they have been idle. Guarded by its peer's lock.
class DataSockets {
 public:
  static constexpr std::size_t max_count = 16;

  struct Events {
    std::function<void()> dial;  ///< Empty at the end that listens.
    std::function<void()> on_frame;
    /// Its socket pauses until the body is read.
    std::function<void(const Frame&, const Transport::ReadBody&)> on_data;
  };

  DataSockets(Link& link, Events events) : link_(link), events_(std::move(events)) {}

  /// They will be needed soon.
  void open();
  /// It uses the socket once the other end has taken it too, which that shows by a heartbeat. An
  /// end that was paused may instead have given up on it: that costs nothing, and `on_abandoned` is
  /// called under the lock.
  void add(net::SocketPtr socket, const net::Done& on_abandoned);
  /// As `Link::send_bulk`. A `flush` must follow.
  void send(const Frame& frame, std::shared_ptr<std::byte> memory, std::function<void()> written);
  void flush();
  /// `is_heard` says that the peer runs.
  void beat(bool is_heard);
  void close();

  /// Appends one for each socket that the peer still writes to.
  void sample(std::vector<Liveness::Sample>& samples, bool is_quiet) const;
  /// Whether bodies wait, and no socket takes any.
  [[nodiscard]] bool are_lacking() const noexcept { return !bulks_.empty() && count_in_use() == 0; }

 private:
  /// A frame to write. By default it is a heartbeat.
  struct Bulk {
    Frame frame{};
    std::shared_ptr<std::byte> memory{};
    std::function<void()> written{};
  };
  /// A socket, and the frames that are under way on it.
  struct Line {
    enum class Reading { header, paused, body, ended };
    enum class Writing { in_use, retiring, ended };

    net::SocketPtr socket;
    Frame in{};
    Bulk out{};
    Reading reading = Reading::header;
    Writing writing = Writing::in_use;
    bool is_writing = false;
  };
  using LineAt = std::list<Line>::iterator;

  [[nodiscard]] std::size_t count_in_use() const noexcept;
  void read(Line& line, std::span<char> bytes, std::function<void()> then);
  void read_frame(LineAt line);
  void read_body(LineAt line);
  void write(LineAt line, Bulk bulk);
  void drop_if_ended(LineAt line);

  Link& link_;
  const Events events_;
  std::list<Line> lines_;
  std::list<Line> joining_;  ///< Those that have not yet brought a heartbeat.
  std::deque<Bulk> bulks_;
  bool has_dialled_ = false;  ///< Since it last retired them.
  bool must_ask_ = false;     ///< The other end has retired some since this one last asked.
  bool owes_heartbeats_ = false;
  unsigned idle_beats_ = 0;
};

}  // namespace peerlane::transfer
