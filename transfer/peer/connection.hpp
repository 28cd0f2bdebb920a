#pragma once

#include <vector>

#include "transfer/peer/control_writer.hpp"
#include "transfer/peer/data_sockets.hpp"
#include "transfer/peer/frame_channel.hpp"
#include "transfer/peer/poller.hpp"

namespace peerlane::transfer {

class Peer;

/// Carries a session's frames until the link fails, and gives each transfer to a transport. Guarded
/// by its peer's lock.
///
/// The frames go through a channel in shared memory if there is one, and else on the *control*
/// socket. The others are *data* sockets, which share the large bodies.
class Connection final : public Link, public std::enable_shared_from_this<Connection> {
 public:
  struct Events {
    std::function<void()> dial_data_sockets;  ///< Empty at the end that listens.
    std::function<void(bool)> on_silence;     ///< It has begun, or ended.
    /// The last word. The session is the owner's to end.
    std::function<void(const Failure&)> on_lost;
  };

  /// `channel` may be null.
  Connection(Peer& peer, const Terms& agreed, net::SocketPtr control_socket,
             std::unique_ptr<net::Channel> channel, Events events);

  void start(const Resumption& other);
  /// As `DataSockets::add`.
  void add_data_socket(net::SocketPtr socket, const net::Done& on_abandoned);
  /// After anything that may have given the session something to send.
  void flush();
  [[nodiscard]] bool is_flushed() const noexcept;
  [[nodiscard]] bool has_channel() const noexcept { return channel_.has_value(); }
  /// The fastest that it has.
  [[nodiscard]] Route route() const noexcept;
  Liveness& liveness() noexcept { return liveness_; }
  // Under no lock: the two parts of a half's call, as `Transport` has them.
  void prepare(PeerTransfer& half);
  /// False if frames are left unsent.
  bool commit(const PeerTransferPtr& half);
  /// As `Transport` has it. A `flush` must follow.
  void unshare(std::uint64_t exposure);
  void trim();
  /// Closes the sockets, without an event.
  void close();

  net::Done guarded(net::Done step) override;
  net::Done tracked(const PeerTransferPtr& half, std::function<void()> then) override;
  std::shared_ptr<void> keep() override { return shared_from_this(); }
  bool locked(bool is_fresh, const std::function<void()>& look) override;
  bool await(const std::function<bool()>& look) override;
  void decline(Route by, const PeerTransferPtr& receive, RouteReason reason) override;
  void fail_soon(const Failure& cause) override;
  void open_data_sockets() override { data_sockets_.open(); }
  void send_bulk(const Frame& frame, std::shared_ptr<std::byte> memory,
                 std::function<void()> written) override {
    data_sockets_.send(frame, std::move(memory), std::move(written));
  }
  void send_small(const Frame& frame, const Selection& bytes,
                  std::function<void()> written) override;
  [[nodiscard]] std::size_t unwritten_bytes() const noexcept override {
    return (channel_ ? beside_channel_ : session.outbox).size();
  }
  [[nodiscard]] const net::Url& remote() const override { return control_->remote(); }
  [[nodiscard]] net::Channel* channel() const noexcept override {
    return channel_ ? &channel_->rings() : nullptr;
  }
  /// Takes the peer's news in place of the poller, or of a network thread.
  void tend(Time now);

 private:
  using TransportList = std::vector<std::unique_ptr<Transport>>;
  struct EndedCopy {
    PeerTransferPtr half;
    std::function<void()> then;
    Failure failure;
  };

  /// Runs `step`, unless it has ended. What that throws ends it.
  template <class Step>
  void guard(Step step);
  /// The same, with a flush.
  template <class Step>
  void carry_out(Step step);
  /// Under no lock.
  void take_ended(std::span<const EndedCopy> copies);
  Poller::Served serve(bool woken);
  void advance();
  /// Whether a call that has `waited` for the peer's answer should go on without it.
  bool gives_up(std::chrono::nanoseconds waited);
  TransportList::iterator transport_of(Route wanted);
  /// Offers it to the transports from `first` on.
  void choose(const PeerTransferPtr& receive, TransportList::iterator first,
              std::optional<RouteReason> reason);
  void choose_routes();
  void beat();
  void check_liveness();
  void end_silence();

  std::string& control_frames() noexcept { return channel_ ? beside_channel_ : session.outbox; }
  void read_control();
  void take_control(const Failure& failure, std::string_view bytes);
  void take_frames_of(std::string_view bytes);
  void take_bulk(const Frame& frame, const Transport::ReadBody& read);
  void read_channel();
  void handle(const Frame& frame, std::string_view body);

  const std::shared_ptr<Peer> peer_;
  Events events_;
  const net::SocketPtr control_;
  FrameReader reader_;
  Flood flood_;
  ControlWriter writer_{*this, *control_, flood_};
  DataSockets data_sockets_;
  std::optional<FrameChannel> channel_;
  TransportList transports_;
  Liveness liveness_{terms.beat, terms.silence};
  /// What a `flush` has met. A frame may be cut, so that the next would pass for the rest of it.
  Failure broken_;
  bool ended_ = false;
  bool is_reading_ = false;  ///< The control socket. If not, a transport has no room.
  bool is_slow_ = false;     ///< A call has given up, and no frame has come since.

  std::vector<EndedCopy> ended_copies_;  ///< Of the poller's round.

  std::string beside_channel_;  ///< Heartbeats and small bodies, while that has the other frames.
};

}  // namespace peerlane::transfer
