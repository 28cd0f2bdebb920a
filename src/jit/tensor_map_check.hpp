#pragma once

#include <peerlane/device_info.hpp>
#include <peerlane/tensor_map.hpp>

#include "base/extent.hpp"

namespace peerlane::jit {

/// Returns `spec` with all its strides. Throws `invalid_argument` if it breaks one of the driver's
/// constraints or leaves `buffer`, and else `unavailable` if the device lacks what it needs.
TensorMapSpec check_tensor_map(TensorMapSpec spec, Extent buffer, const DeviceInfo& device);

}  // namespace peerlane::jit
