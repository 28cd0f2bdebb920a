#pragma once

#include <peerlane/tensor_map.hpp>

#include "base/extent.hpp"

namespace peerlane::backend::cuda {

/// As `Context::encode`, in the current context.
TensorMap::Encoded encode_tensor_map(Address start, const TensorMapSpec& spec);

}  // namespace peerlane::backend::cuda
