// What a launch must satisfy before it is queued. Each check throws `invalid_argument`, with the
// value that was asked for and the one that is allowed.
#pragma once

#include <peerlane/device_info.hpp>
#include <peerlane/launch.hpp>

#include <cstddef>
#include <span>

#include "backend/backend.hpp"
#include "base/service.hpp"

namespace peerlane::jit {

backend::Geometry check_shape(const Shape& shape, const DeviceInfo& device,
                              const backend::Function& function);

/// The size of the kernel's block of arguments.
inline std::size_t packed_size(const backend::Function& function) {
  if (function.parameters.empty()) return 0;
  return function.parameters.back().offset + function.parameters.back().size;
}

/// Checks count, sizes and kinds, and lays the arguments out in `packed`.
void pack_arguments(std::span<const detail::Operand> operands, const backend::Function& function,
                    std::byte* packed);

}  // namespace peerlane::jit
