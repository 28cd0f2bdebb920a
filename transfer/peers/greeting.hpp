#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "net/handshake.hpp"
#include "transfer/peers/frame.hpp"
#include "transfer/peers/visitors.hpp"

namespace peerlane::transfer {

/// What each end of a new socket says of itself.
struct Introduction {
  std::string name;
  std::uint64_t chunk_bytes = 0;
  std::chrono::milliseconds peer_timeout{};
  std::uint64_t token = 0;  ///< Of the connection that the socket is a lane of; 0 to begin one.
};

/// A socket on its way to a connection. The socket closes if that takes too long, or if this is
/// dropped before `take`. Its callbacks come under no lock.
class Greeting : public std::enable_shared_from_this<Greeting> {
 public:
  using Introduced = std::function<void(const Failure&, const std::shared_ptr<Greeting>&)>;

  /// Authenticates, and exchanges introductions. With `visitors`, which outlives it, it hears
  /// first; a caller that is no peer goes there, and `done` gets no greeting.
  static void begin(net::Network& network, net::SocketPtr socket, bool dialled,
                    const net::Credentials& credentials, Introduction own, Introduced done,
                    const Visitors* visitors = nullptr);

  Greeting(net::SocketPtr socket, Introduction own)
      : socket_(std::move(socket)), own_(std::move(own)) {}

  /// For `propose` and `accept`.
  void say(Frame frame, const Resumption& own, net::Done done);
  /// Fails unless the next frame is of that one of the two.
  void hear(Frame::Type type, net::Done done);
  net::SocketPtr take();

  [[nodiscard]] const Introduction& other() const noexcept { return other_; }
  [[nodiscard]] const Frame& heard() const noexcept { return heard_; }
  [[nodiscard]] const Resumption& resumption() const noexcept { return resumption_; }
  [[nodiscard]] const net::Url& remote() const { return socket_->remote(); }

 private:
  void sort(const Visitors& visitors, const Introduced& done);
  void introduce(const Introduced& done, bool has_heard);
  void write_frame(Frame frame, std::string_view body, net::Done done);
  void read_frame(Frame::Type type, net::Done done);
  void expire();

  const net::SocketPtr socket_;
  const Introduction own_;
  std::atomic<bool> decided_{false};
  std::string said_;
  Frame heard_;
  Introduction other_;
  Resumption resumption_;
};

}  // namespace peerlane::transfer
