// What a node needs of its runtime's peers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "net/pipe.hpp"

namespace peerlane::transfer {

/// Takes a caller that has proven the secret, and whose first 32 bytes are not a peer's. It is
/// called on a network thread, with where the call came from.
using Visitors = std::function<void(std::unique_ptr<net::Pipe>, std::string_view first_bytes,
                                    const std::string& origin)>;

struct PeerState {
  std::string name;
  std::string address;  ///< Empty if it is the one that calls.
  bool connected = false;
  std::string trouble;  ///< Why it is not, if that is known.
};

}  // namespace peerlane::transfer
