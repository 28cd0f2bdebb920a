#pragma once

#include <peerlane/bytes.hpp>
#include <peerlane/future.hpp>
#include <peerlane/timeout.hpp>
#include <peerlane/transfer.hpp>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace peerlane {

/// Encrypts TCP. The files are PEM. Without any, a certificate is made up for the runtime's life,
/// which is safe because the secret is proven for each TLS session.
struct Tls {
  std::string certificate_file{};
  std::string key_file{};
  /// If given, the other end's certificate must come from it. Its names are not checked.
  std::string authority_file{};
};

/// May gain members.
enum class PeerState {
  connecting,  ///< It has never been connected.
  connected,
  /// Connected, but silent for `peer_timeout` or more: paused, or busy. Its halves go on waiting.
  silent,
  lost,  ///< It has ended, or the link to it is cut.
};

std::string_view to_string(PeerState state) noexcept;

/// One peer, as `Runtime::peers` lists it.
struct PeerInfo {
  std::string name{};
  PeerState state = PeerState::connecting;
  /// The best route of its connection, while it has one. A transfer may still need a slower one.
  std::optional<Route> route{};
  /// 0 until it has connected. It grows each time that the peer has restarted, and only then do the
  /// two count their turns from zero.
  std::uint64_t incarnation = 0;
  /// Empty if it is the one that calls.
  std::string address{};
  /// Why it is not connected, if that is known.
  std::string reason{};
};

/// What `Runtime::on_peer` returns. Thread-safe. Dropping it cancels nothing.
class Subscription {
 public:
  /// Of nothing; `cancel` throws `invalid_argument`.
  Subscription() noexcept = default;

  /// Ends the calls, but does not wait for one that is under way. May be called again.
  void cancel() const;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Service> service_;
  std::uint64_t id_ = 0;
};

/// As the `.peer` of `receive_message`: whichever peer has a message of that id, or this runtime.
/// It is too long to be a name.
inline const std::string any_peer(256, '*');

/// Options of `send_message` and `receive_message`.
struct MessageOptions {
  /// Empty means this runtime; an unknown name is `not_found`.
  std::string peer{};
  /// Counted from the call; `forever` is allowed.
  Timeout timeout = Timeout::unless_lost(std::chrono::minutes(10));
};

/// The bytes of a message, and who has sent them.
struct Message : Bytes {
  /// Empty for this runtime.
  std::string peer{};
  /// The peer's when the message came, as `Runtime::peers` shows it; 0 for this runtime.
  std::uint64_t incarnation = 0;
};

/// The future of a `receive_message`.
class MessageFuture : public Future<Bytes> {
 public:
  Message get() const {  // NOLINT(modernize-use-nodiscard): as `Future::get`
    Message result;
    ticket().get(result);
    return result;
  }

  /// As `Future::on_ready`, but the callback may take a `MessageFuture`.
  template <class Callback>
  void on_ready(Callback callback) const {
    ticket().on_ready(bound(std::move(callback), *this));
  }
};

}  // namespace peerlane
