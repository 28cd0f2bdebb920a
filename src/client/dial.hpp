#pragma once

#include <peerlane/connect.hpp>

#include <memory>

#include "net/pipe.hpp"

namespace peerlane::client {

/// Connects, proves the secret, and is welcomed. Throws as `connect` does.
std::unique_ptr<net::Pipe> dial(std::string_view url, const ConnectOptions& options);

}  // namespace peerlane::client
