#pragma once

#include <peerlane/peers.hpp>
#include <peerlane/runtime.hpp>
#include <peerlane/timeout.hpp>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace peerlane {

struct ConnectOptions {
  /// The node's, for TCP. It is never sent or logged.
  std::string secret{};
  /// If the node uses TLS.
  std::optional<Tls> tls{};
  /// How long connecting may take, and how long the node may be silent; 10 ms or more.
  Timeout timeout = std::chrono::seconds(10);
  /// What the node's status and log call this client: up to 255 bytes.
  std::string name{};
  /// Clients that name one space share their ids: up to 255 bytes. Without one, a client's ids are
  /// its own.
  std::string space{};
};

/// A runtime whose devices are those of the node at `unix:PATH` or `tcp://HOST:PORT`. There `wrap`,
/// `adopt`, `.stream`, `wait_on`, `in_place` and module hooks throw `invalid_argument`.
///
/// Throws `unavailable` or `unauthorized`. Once the node is lost, all fails with `peer_lost`, or
/// with what the node gave as its reason.
[[nodiscard]] Runtime connect(std::string_view url, const ConnectOptions& options = {});

}  // namespace peerlane
