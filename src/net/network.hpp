// Sockets and timers, without Asio in sight. All is thread-safe, and every callback runs on one of
// the network's threads, never inside the call that was given it.
#pragma once

#include <peerlane/peers.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/failure.hpp"
#include "net/address.hpp"
#include "net/pipe.hpp"

namespace peerlane::net {

using Done = std::function<void(const Failure&)>;

/// A stream of bytes, with one read and one write under way at most. Their memory stays until
/// `done`.
class Socket {
 public:
  Socket() = default;
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  virtual ~Socket() = default;

  virtual void read(std::span<char> all, Done done) = 0;
  virtual void write(std::string_view head, std::string_view body, Done done) = 0;
  /// Starts TLS.
  virtual void secure(bool as_server, Done done) = 0;
  /// Fails what is under way, and all that follows.
  virtual void close() = 0;

  /// Inside one of its callbacks, with nothing else under way, and the other end waiting for a
  /// word: hands the connection over, and is closed.
  virtual std::unique_ptr<Pipe> detach() = 0;

  /// Once secure: bytes that only the two ends of this TLS session know.
  [[nodiscard]] virtual std::string binding() = 0;
  /// It grows while bytes arrive, also within one long read.
  [[nodiscard]] virtual std::uint64_t read_progress() const noexcept = 0;
  /// Until it is closed: if the other machine owes an acknowledgement, the time since its last one;
  /// else 0. That machine's kernel sends them even while the process is paused.
  [[nodiscard]] virtual std::chrono::nanoseconds unacknowledged_for() = 0;
  /// Of a Unix socket that was accepted, it names no real path.
  [[nodiscard]] virtual const Url& remote() const = 0;
};

using SocketPtr = std::shared_ptr<Socket>;

/// Why a call has reached no listener.
struct Unreachable final : Error {
  Unreachable(const std::string& message, bool is_known)
      : Error(Errc::peer_lost, message), nobody_listens(is_known) {}

  bool nobody_listens;  ///< Its machine has said so.
};

/// It must outlive its sockets. A Unix socket is only ever between processes of one user.
class Network {
 public:
  static std::unique_ptr<Network> start(unsigned threads, const std::optional<Tls>& tls);

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// Gets a socket, or why there is none.
  using Opened = std::function<void(const Failure&, SocketPtr)>;

  /// Returns the address, with its real port. Throws `unavailable`. `on_call` gets `resource_limit`
  /// again and again while no call can be taken.
  virtual Url listen(const Url& url, Opened on_call) = 0;
  virtual void dial(const Url& url, std::chrono::nanoseconds timeout, Opened done) = 0;
  virtual void post(std::function<void()> task) = 0;
  virtual void after(std::chrono::nanoseconds delay, std::function<void()> task) = 0;

  /// Joins the threads, but for one that is resolving a name, which cannot be interrupted and ends
  /// by itself. Callbacks that are still due are never called.
  virtual void stop() = 0;
};

}  // namespace peerlane::net
