#pragma once

#include <peerlane/kernel.hpp>

#include "backend/backend.hpp"

namespace peerlane::backend::host {

/// Builds `source` into a shared object with the system compiler: PEERLANE_HOST_CXX, or `c++`.
Image compile(const KernelSource& source);

}  // namespace peerlane::backend::host
