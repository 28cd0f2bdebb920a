#pragma once

#include <peerlane/connect.hpp>

#include <memory>

#include "net/pipe.hpp"

namespace peerlane::client {

/// Connects, proves the secret, and is welcomed. Throws as `connect` does. With `status`, the
/// connection is for that alone; a runtime that is no node puts it there at once, and hangs up.
std::unique_ptr<net::Pipe> dial(std::string_view url, const ConnectOptions& options,
                                std::string* status = nullptr);

}  // namespace peerlane::client
