// Host memory that processes share, pinned for a GPU.
#pragma once

#include "backend/cuda/context.hpp"

namespace peerlane::backend::cuda {

std::unique_ptr<Mapping> map_and_pin(CudaContext& context, const Export& memory);

/// The same bytes at other addresses. Null for null.
std::shared_ptr<Segment> pin_segment(CudaContext& context, std::shared_ptr<Segment> memory);

}  // namespace peerlane::backend::cuda
