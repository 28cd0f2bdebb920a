// Sockets and timers, without Asio in sight. All is thread-safe, and every callback runs on one of
// the network's threads, never inside the call that was given it.
#pragma once

#include <peerlane/peers.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "net/socket.hpp"

namespace peerlane::net {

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
