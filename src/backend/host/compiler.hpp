#pragma once

#include <peerlane/kernel.hpp>

#include "backend/backend.hpp"

namespace peerlane::backend::host {

/// Builds `unit` into a shared object with the system compiler: PEERLANE_HOST_CXX, or `c++`.
Image compile(const Unit& unit);

/// `Context::recipe` for `compile`.
std::string recipe(const KernelSource& source);

}  // namespace peerlane::backend::host
