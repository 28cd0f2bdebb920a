#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "net/handshake.hpp"
#include "transfer/peer/client_handler.hpp"
#include "transfer/peer/frame.hpp"

namespace peerlane::transfer {

/// What each end of a new socket says of itself.
struct Introduction {
  std::string name;
  std::uint64_t chunk_bytes = 0;
  std::chrono::milliseconds peer_timeout{};
  std::uint64_t token =
      0;  ///< Of the connection that the socket is a data socket of; 0 to begin one.
};

/// A socket on its way to a connection. The socket closes if that takes too long, or if this is
/// dropped before `take`. Its callbacks come under no lock.
class PendingConnection : public std::enable_shared_from_this<PendingConnection> {
 public:
  using Introduced = std::function<void(const Failure&, const std::shared_ptr<PendingConnection>&)>;

  /// Authenticates, and exchanges introductions. With `handlers`, which outlive it, it hears
  /// first; a caller that is no peer goes there, and `done` gets nothing.
  static void begin(net::Network& network, net::SocketPtr socket, bool dialled,
                    const net::Credentials& credentials, Introduction own, Introduced done,
                    const Handlers* handlers = nullptr);

  PendingConnection(net::SocketPtr socket, Introduction own)
      : socket_(std::move(socket)), own_(std::move(own)) {}

  /// For `propose` and `accept`.
  void send_frame(Frame frame, const Resumption& own, net::Done done);
  /// Fails unless the next frame is of that one of the two.
  void receive_frame(Frame::Type type, net::Done done);
  net::SocketPtr take();

  [[nodiscard]] const Introduction& other() const noexcept { return other_; }
  [[nodiscard]] const Frame& received() const noexcept { return received_; }
  [[nodiscard]] const Resumption& resumption() const noexcept { return resumption_; }
  [[nodiscard]] const net::Url& remote() const { return socket_->remote(); }

 private:
  void sort(const Handlers& handlers, const Introduced& done);
  void answer_status(const Handlers& handlers, const Introduced& done);
  void introduce(const Introduced& done, bool has_received);
  void write_frame(Frame frame, std::string_view body, net::Done done);
  void read_frame(Frame::Type type, net::Done done);
  void expire();

  const net::SocketPtr socket_;
  const Introduction own_;
  std::atomic<bool> decided_{false};
  std::string sent_;
  Frame received_;
  Introduction other_;
  Resumption resumption_;
};

}  // namespace peerlane::transfer
