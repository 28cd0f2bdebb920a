#pragma once

#include <peerlane/runtime.hpp>

#include <memory>

#include "base/service.hpp"

namespace peerlane::runtime {

/// A runtime whose devices are this process's.
std::shared_ptr<detail::Service> open_local(const RuntimeOptions& options);

}  // namespace peerlane::runtime
