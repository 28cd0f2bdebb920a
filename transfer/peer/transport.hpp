// The two interfaces between a connection and the ways in which it moves bytes.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "net/channel.hpp"
#include "net/network.hpp"
#include "transfer/peer/session.hpp"

namespace peerlane::transfer {

struct PeerContext;

/// One way to move the bytes of one connection's transfers. Guarded by its peer's lock, and never
/// called under the scheduler's. What it throws ends the connection.
class Transport {
 public:
  /// Reads the body of a frame into `memory`, and then calls `then`.
  using ReadBody =
      std::function<void(std::shared_ptr<std::byte> memory, std::function<void()> then)>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual Route route() const noexcept = 0;
  /// Whether it wants the receives that insist on no route.
  [[nodiscard]] virtual bool is_default() const noexcept = 0;

  // A half's call does all that takes the driver, so that its partner can finish whatever this
  // process does next.
  /// Before the half is offered, and under no lock. True if it is likely to take this route.
  virtual bool prepare(PeerTransfer& half) = 0;
  /// What is left of the call: `job` to run under no lock, or else news to wait for.
  struct Rest {
    bool is_done = true;
    bool is_at_work = false;  ///< It waits for a thread of this process, and not for the peer.
    std::function<void()> job{};
  };
  /// Once it has been offered, again and again until nothing is left, or it `must_end`.
  virtual Rest commit(const PeerTransferPtr& /*half*/, bool /*must_end*/) { return {}; }

  /// Before all other frames.
  virtual void greet() {}
  /// Only where the two ends share memory.
  virtual void take_paired(const PeerTransferPtr& /*half*/) {}
  /// Offers it an access or a look-up, when that is new and when it is ready. If it takes that, it
  /// ends it, or calls `Accesses::decline`, now or later.
  virtual bool map(const PeerTransferPtr& /*access*/) { return false; }
  /// The peer has asked for the exposure, and may map it. It is held until no access can touch it.
  virtual void share(const ExposurePtr& /*exposure*/) {}
  virtual void unshare(std::uint64_t /*exposure*/) {}
  /// Offers it a receive that is ready. If it takes that, it calls `Receives::go` or
  /// `Link::decline`, now or later. If not, it may say why in `reason`, which holds what the faster
  /// ones have said.
  virtual bool serve(const PeerTransferPtr& receive, std::optional<RouteReason>& reason) = 0;
  /// A send is ready on both sides, and its receiver has chosen this route.
  virtual void start(PeerTransferPtr send) = 0;
  /// A send is ready, and is likely to take this route, but its receiver has not chosen yet.
  virtual void send_eagerly(const PeerTransferPtr& /*send*/) {}

  /// False unless the frame is one of its own.
  virtual bool handle(const Frame& /*frame*/, std::string_view /*body*/) { return false; }
  /// The same for a frame whose body is still in its data socket, which pauses until `read` is
  /// called.
  virtual bool handle_bulk(const Frame& /*frame*/, const ReadBody& /*read*/) { return false; }
  /// Whether it holds bytes of the control socket that it has no room for. That pauses meanwhile.
  [[nodiscard]] virtual bool is_congested() const noexcept { return false; }

  /// After anything has happened: starts what now has room.
  virtual void flush() = 0;
  /// Gives up what is idle.
  virtual void trim() {}
  /// Stops, without waiting for the peer. No callback of its link's follows.
  virtual void close() = 0;
};

/// What the two ends of a connection have agreed on.
struct Terms {
  std::uint64_t chunk_bytes = 0;
  std::chrono::nanoseconds beat{};     ///< How often each says that it lives.
  std::chrono::nanoseconds silence{};  ///< How long this one bears with the other.
  std::uint64_t features = 0;          ///< As `Frame::Feature`.
  std::uint64_t token = 0;
};

/// What a connection does for its transports. Its callbacks keep it, and so them, alive.
class Link {
 public:
  /// A callback for any thread. It takes the peer's lock and, unless the connection has ended, runs
  /// `step`; what that throws ends the connection.
  virtual net::Done guarded(net::Done step) = 0;
  /// The same for a copy that touches the half's view, whose end that then waits for. A failure
  /// aborts the half. `then` follows, though the half may be over.
  virtual net::Done tracked(const PeerTransferPtr& half, std::function<void()> then) = 0;

  /// Keeps it, and so its transports, alive.
  virtual std::shared_ptr<void> keep() = 0;

  /// For `Transport::prepare`: takes the peer's lock and, unless the connection has ended, runs
  /// `look`. With `is_fresh` it first takes the peer's news.
  virtual bool locked(bool is_fresh, const std::function<void()>& look) = 0;
  /// The same, again and again, until `look` says that it has what it needs, or the peer is slow.
  virtual bool await(const std::function<bool()>& look) = 0;

  /// Passes a receive that `by` has taken on to the slower transports.
  virtual void decline(Route by, const PeerTransferPtr& receive, RouteReason reason) = 0;
  /// Ends the connection, once what has arrived is read.
  virtual void fail_soon(const Failure& cause) = 0;
  /// For a transfer that will need them. Both ends call it, and the one that dialled opens them.
  virtual void open_data_sockets() = 0;
  /// Sends a frame with `frame.length` bytes of `memory` on a data socket.
  virtual void send_bulk(const Frame& frame, std::shared_ptr<std::byte> memory,
                         std::function<void()> written) = 0;
  /// Sends a frame on the control socket, with a copy of `bytes`, which the host reaches. `written`
  /// may be empty.
  virtual void send_small(const Frame& frame, const Selection& bytes,
                          std::function<void()> written) = 0;
  /// What waits for the control socket.
  [[nodiscard]] virtual std::size_t unwritten_bytes() const noexcept = 0;

  [[nodiscard]] virtual const net::Url& remote() const = 0;
  /// Null unless the two ends share memory. Its rings are not for a transport.
  [[nodiscard]] virtual net::Channel* channel() const noexcept = 0;

  PeerContext& context;
  Session& session;
  const Terms terms;

 protected:
  Link(PeerContext& shared, Session& carried, const Terms& agreed)
      : context(shared), session(carried), terms(agreed) {}
  ~Link() = default;
};

}  // namespace peerlane::transfer
