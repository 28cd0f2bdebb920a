// What a runtime and its node need of the listener, for callers that are no peers.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "net/pipe.hpp"

namespace peerlane::transfer {

/// Takes a caller that has proven the secret, and whose first 32 bytes are not a peer's. It is
/// called on a network thread, with where the call came from.
using ClientHandler = std::function<void(std::unique_ptr<net::Pipe>, std::string_view first_bytes,
                                         const std::string& origin)>;

/// Who serves the callers that are no peers.
struct Handlers {
  ClientHandler clients;  ///< Empty, but in a node.
  /// Elsewhere, this gives the answer to `peerlane status`. It is called on a network thread.
  std::function<std::string()> status;
};

/// The messages of one id and one sender that nobody has received yet.
struct WaitingMessages {
  std::string peer;         ///< Empty for this runtime.
  std::uint64_t space = 0;  ///< Of those of this runtime.
  std::uint64_t id = 0;
  std::uint64_t count = 0;
  std::uint64_t bytes = 0;
  std::chrono::nanoseconds age{};  ///< Of the oldest.
};

}  // namespace peerlane::transfer
