#pragma once

#include <peerlane/timeout.hpp>
#include <peerlane/transfer.hpp>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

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

/// Options of `send_message` and `receive_message`.
struct MessageOptions {
  /// Empty means this runtime; an unknown name is `not_found`.
  std::string peer{};
  /// Counted from the call; `forever` is allowed.
  Timeout timeout = Timeout::unless_lost(std::chrono::minutes(10));
};

}  // namespace peerlane
