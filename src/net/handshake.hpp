#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "net/network.hpp"

namespace peerlane::net {

/// Of all that docs/protocol.md describes.
inline constexpr std::uint32_t wire_version = 5;

struct Credentials {
  Credentials() = default;
  /// A secret is bytes. White space at its end does not count, wherever it comes from: an editor
  /// or `echo` adds some to a file, and a shell takes some from a variable.
  Credentials(std::string_view given, bool uses_tls)
      : secret(given.substr(0, given.find_last_not_of(" \t\n\v\f\r") + 1)), tls(uses_tls) {}

  std::string secret;
  bool tls = false;
  /// A caller may prove one of these instead, and is then answered with the same.
  std::set<std::string> other_secrets;
};

/// Agrees on the version and on TLS, and proves the secret both ways; a Unix socket needs neither
/// of the last two. Fails with `unavailable` for a mismatch, `unauthorized`, or `peer_lost`. It has
/// no deadline: close the socket to end it.
void authenticate(const SocketPtr& socket, bool dialled, const Credentials& credentials, Done done);

}  // namespace peerlane::net
