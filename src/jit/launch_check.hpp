#pragma once

#include <peerlane/device_info.hpp>
#include <peerlane/launch.hpp>

#include "backend/code.hpp"

namespace peerlane::jit {

/// Throws `invalid_argument`, with the value that was asked for and the one that is allowed, unless
/// the device can launch the kernel so.
backend::Geometry check_shape(const Shape& shape, const DeviceInfo& device,
                              const backend::Function& function);

}  // namespace peerlane::jit
