// A launch's arguments, as the kernel gets them.
#pragma once

#include <cstddef>
#include <span>

#include "backend/code.hpp"
#include "base/failure.hpp"
#include "views/view.hpp"

namespace peerlane::jit {

/// What a checked parameter says of its first access out of range, as arguments.cuh writes it.
struct BoundsViolation {
  std::uint32_t happened = 0;
  std::uint32_t dimension = 0;
  std::int64_t index = 0;
  std::int64_t length = 0;
};

/// The size of the kernel's block of arguments.
inline std::size_t packed_size(const backend::Function& function) {
  if (function.parameters.empty()) return 0;
  return function.parameters.back().offset + function.parameters.back().size;
}

/// Lays the arguments out in `packed`, and returns whether any is checked. Throws
/// `invalid_argument` if their count, sizes, kinds or element types do not fit.
bool pack_arguments(std::span<const detail::Operand> operands, const backend::Function& function,
                    std::byte* packed);

/// Points each checked argument at its record. There is one for each parameter.
void attach(BoundsViolation* records, const backend::Function& function, std::byte* packed);

/// Once the launch has ended: what the first record that was written says, or null.
Failure find_violation(const BoundsViolation* records, const backend::Function& function);

}  // namespace peerlane::jit
