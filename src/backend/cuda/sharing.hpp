// The application's own memory, as other processes map it.
#pragma once

#include <memory>

#include "backend/cuda/pointer.hpp"
#include "backend/segment.hpp"

namespace peerlane::backend::cuda {

/// `Context::share` for a GPU.
std::shared_ptr<ApplicationSegment> share_memory(CUcontext context, Extent extent, Sharing sharing);
/// The same for parts that are known. Null if there are none, or too many.
std::shared_ptr<ApplicationSegment> share_parts(CUcontext context, Parts parts, Sharing sharing);

/// `Context::map` for an export that has an IPC handle. Its end waits for running kernels.
std::unique_ptr<Mapping> open_ipc_handle(CUcontext context, const Export& memory);

}  // namespace peerlane::backend::cuda
