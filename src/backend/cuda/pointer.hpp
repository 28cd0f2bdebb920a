#pragma once

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// `Context::inspect` for a GPU.
Reach inspect_pointer(CUcontext context, int ordinal, Extent extent);

}  // namespace peerlane::backend::cuda
