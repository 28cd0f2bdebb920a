#pragma once

#include <peerlane/kernel.hpp>

#include <string>

#include "backend/backend.hpp"

namespace peerlane::backend::cuda {

/// Compiles to machine code for `architecture` (`sm_90`): PTX from a toolkit newer than the driver
/// would not load. Needs no driver; `driver_version` only says which NVRTC to prefer.
Image compile(const KernelSource& source, const std::string& architecture, int driver_version);

}  // namespace peerlane::backend::cuda
