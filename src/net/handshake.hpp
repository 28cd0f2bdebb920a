#pragma once

#include <cstdint>
#include <string>

#include "net/network.hpp"

namespace peerlane::net {

/// Of all that docs/protocol.md describes.
inline constexpr std::uint32_t wire_version = 1;

struct Credentials {
  std::string secret;
  bool tls = false;
};

/// Agrees on the version and on TLS, and proves the secret both ways; a Unix socket needs neither
/// of the last two. Fails with `unavailable` for a mismatch, `unauthorized`, or `peer_lost`. It has
/// no deadline: close the socket to end it.
void authenticate(const SocketPtr& socket, bool dialled, const Credentials& credentials, Done done);

}  // namespace peerlane::net
