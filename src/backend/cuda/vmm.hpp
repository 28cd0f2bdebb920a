// Segments of GPU memory, by the driver's virtual memory calls. Unlike its older IPC handles, their
// memory lives until the last process lets go of it.
#pragma once

#include <memory>
#include <span>

#include "backend/cuda/driver.hpp"
#include "backend/segment.hpp"

namespace peerlane::backend::cuda {

/// On the first of `devices`, and open to them all. Null if the GPU has no such memory, or none of
/// so few bytes; throws if the driver refuses.
std::shared_ptr<Segment> make_segment(CUcontext context, std::span<const CUdevice> devices,
                                      std::uint64_t bytes);

std::unique_ptr<Mapping> map_segment(CUcontext context, CUdevice device, const Export& memory);

}  // namespace peerlane::backend::cuda
