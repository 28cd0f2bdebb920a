#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "transfer/peer/carrier.hpp"
#include "transfer/peer/liveness.hpp"
#include "transfer/transports/ipc/link.hpp"
#include "transfer/transports/ucx/link.hpp"

namespace peerlane::transfer {

/// Carries a session, and chooses each transfer's route. Guarded by the hub's mutex.
///
/// One socket has the frames, unless `ipc` has them, and small transfers, so that nothing large
/// holds them up. The others, its data sockets, or else UCX, share the chunks of large ones. Every
/// chunk is staged, so neither ever holds a user's memory, and a half can end without waiting for
/// its peer.
class Connection final : public Carrier, public std::enable_shared_from_this<Connection> {
 public:
  /// What the two ends have agreed on.
  struct Terms {
    std::uint64_t chunk_bytes = 0;
    std::chrono::nanoseconds beat{};     ///< How often each says that it lives.
    std::chrono::nanoseconds silence{};  ///< How long this one bears with the other.
    std::uint64_t features = 0;          ///< As `Frame::Feature`.
    std::uint64_t token = 0;
  };
  struct Events {
    std::function<void()> on_first_frame;
    std::function<void(bool)> on_silence;  ///< It has begun, or ended.
    std::function<void()> on_ucx_failed;   ///< After its probe has passed.
    /// The last word. The session is the owner's to end.
    std::function<void(const Failure&)> on_lost;
  };

  static constexpr std::size_t max_data_sockets = 16;

  static std::uint64_t chunk_bytes(const Limits& limits) noexcept;

  Connection(Hub& hub, std::shared_ptr<Session> session, Terms terms, Events events);

  /// `channel` may be null.
  void start(net::SocketPtr socket, std::unique_ptr<net::Channel> channel, const Resumption& other);
  void add_data_socket(net::SocketPtr socket);
  /// After anything that may have given the session something to send.
  void flush();
  [[nodiscard]] bool is_flushed() const noexcept;
  [[nodiscard]] bool has_channel() const noexcept { return ipc_.has_value(); }
  /// The best that it has.
  [[nodiscard]] Route route() const noexcept {
    return ipc_ ? Route::ipc : has_rdma() ? Route::ucx : Route::tcp;
  }
  Liveness& liveness() noexcept { return liveness_; }
  /// Not under the mutex: takes the channel's news in the poller's place.
  void tend();
  /// Closes the sockets, without an event.
  void close();
  /// For a socket but the first, or a write: what has arrived on the first is still read for a
  /// while.
  void fail_soon(const Failure& cause);

  net::Done guarded(net::Done step) override;
  net::Done tracked(const PeerTransferPtr& half, std::function<void()> then) override;
  void fall_back(const PeerTransferPtr& receive, RouteReason why) override;

 private:
  /// Staging memory for one direction of small or of large transfers. It always allows one chunk.
  struct Budget {
    [[nodiscard]] bool allows(std::uint64_t bytes) const noexcept {
      return used == 0 || used + bytes <= max;
    }

    std::uint64_t max = 0;
    std::uint64_t used = 0;
  };
  struct Chunk {
    Frame frame;
    std::shared_ptr<std::byte> memory{};
    bool on_device = false;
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

  /// Runs `step`, unless it has ended, and flushes. What either throws ends it.
  template <class Step>
  void carry_out(Step step);
  Poller::Served serve(bool woken);
  void advance();
  [[nodiscard]] bool has_rdma() const noexcept {
    return ucx_ && (terms_.features & Frame::rdma) != 0;
  }
  void fail_by_ucx(const Failure& cause);
  RouteReason why_sockets();
  void choose(const PeerTransferPtr& receive);
  void start_send(PeerTransferPtr send);
  std::string& socket_frames() noexcept { return ipc_ ? beside_ipc_ : session_->outbox; }
  void fail(const Failure& cause);
  void beat();
  void check_liveness();
  void end_silence();
  [[nodiscard]] bool is_small(std::uint64_t bytes) const noexcept;
  Line& control() { return lines_.front(); }
  void take_memory(Chunk& chunk, Budget& budget);
  void copy(const PeerTransferPtr& half, const Chunk& chunk, const std::function<void()>& then);

  // Receiving (connection_in.cpp).
  void read_frame(Line& line);
  void read_body(Line& line);
  void read_chunk(Line& line);
  void handle(const Frame& frame, std::string_view body);
  void fetch_announced();
  void land(const Chunk& chunk, Budget& budget, Route route);
  void make_room(Budget& budget, std::uint64_t bytes);
  void read(Line& line, std::span<char> bytes, std::function<void()> then);

  // Sending.
  void start_chunks(std::deque<PeerTransferPtr>& sends, Budget& budget);
  void send_chunk(const PeerTransfer& send, const Chunk& chunk, Budget& budget);
  void write_frames();
  void write_chunks();

  Hub& hub_;
  const std::shared_ptr<Session> session_;
  const Terms terms_;
  Events events_;
  std::list<Line> lines_;
  std::optional<IpcLink> ipc_;
  std::string beside_ipc_;  ///< Heartbeats and small chunks, while that has the other frames.
  std::optional<UcxLink> ucx_;
  bool ended_ = false;
  bool owes_heartbeats_ = false;
  Liveness liveness_{terms_.beat, terms_.silence};

  Budget small_in_, large_in_, small_out_, large_out_;
  std::uint64_t small_in_outbox_ = 0;
  std::deque<PeerTransferPtr> small_sends_;
  std::deque<PeerTransferPtr> large_sends_;  ///< They take turns, a chunk each.
  std::deque<Chunk> filled_;                 ///< Waiting for a data socket.

  std::uint64_t ucx_sent_ = 0;
  std::uint64_t ucx_announced_ = 0;
  /// Chunks that UCX has for this side, small and large, each with its number. They wait for room.
  std::array<std::deque<std::pair<std::uint64_t, Frame>>, 2> announced_;
};

}  // namespace peerlane::transfer
