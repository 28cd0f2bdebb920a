#pragma once

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// `Context::inspect` for a GPU.
Reach inspect_pointer(CUcontext context, int ordinal, Extent extent);

/// Whether the kernels of `context` may use the device memory at `address`.
bool is_reachable(CUcontext context, Address address);

}  // namespace peerlane::backend::cuda
