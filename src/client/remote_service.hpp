#pragma once

#include <peerlane/connect.hpp>

#include <memory>
#include <string>

#include "runtime/service.hpp"

namespace peerlane::client {

/// A runtime whose devices are a node's.
std::shared_ptr<detail::Service> open_remote(std::string_view url, const ConnectOptions& options);

/// That node's or runtime's state, as the JSON of `peerlane status`.
std::string fetch_status(std::string_view url, const ConnectOptions& options);

}  // namespace peerlane::client
