#include "jit/launch_check.hpp"

#include <cstring>

namespace peerlane::jit {
namespace {

using detail::Kind;

std::array<std::uint32_t, 3> check_extent(const char* what, Dim3 asked, std::uint64_t least,
                                          Dim3 most) {
  if (asked.x > most.x || asked.y > most.y || asked.z > most.z || asked.x < least ||
      asked.y < least || asked.z < least) {
    const auto shown = [](std::uint64_t value) { return static_cast<std::int64_t>(value); };
    raise(Errc::invalid_argument,
          "the {} is {} x {} x {}; this device allows from {} to {} x {} x {}", what,
          shown(asked.x), shown(asked.y), shown(asked.z), least, most.x, most.y, most.z);
  }
  return {static_cast<std::uint32_t>(asked.x), static_cast<std::uint32_t>(asked.y),
          static_cast<std::uint32_t>(asked.z)};
}

const char* name_of(Kind kind) {
  switch (kind) {
    case Kind::pointer: return "a pointer";
    case Kind::floating: return "a floating-point number";
    case Kind::integer: return "an integer";
    default: return "a value";
  }
}

/// An integer may stand for a pointer, as a `CUdeviceptr` does, and a struct for anything.
bool fits(Kind given, Kind wanted) {
  return given == wanted || given == Kind::other || wanted == Kind::other ||
         (given == Kind::integer && wanted == Kind::pointer);
}

}  // namespace

backend::Geometry check_shape(const Shape& shape, const DeviceInfo& device,
                              const backend::Function& function) {
  const backend::Geometry geometry{check_extent("grid", shape.grid, 0, device.max_grid),
                                   check_extent("block", shape.block, 1, device.max_block),
                                   static_cast<std::uint32_t>(shape.shared_bytes)};
  const std::uint64_t threads = shape.block.x * shape.block.y * shape.block.z;
  if (threads > function.max_block_threads) {
    raise(Errc::invalid_argument, "a block has {} threads; this kernel allows at most {}", threads,
          function.max_block_threads);
  }
  if (shape.shared_bytes > function.max_dynamic_shared_bytes) {
    raise(Errc::invalid_argument,
          "a block asks for {} bytes of dynamic shared memory; this kernel may have at most {}",
          shape.shared_bytes, function.max_dynamic_shared_bytes);
  }
  return geometry;
}

void pack_arguments(std::span<const detail::Operand> operands, const backend::Function& function,
                    std::byte* packed) {
  if (operands.size() != function.parameters.size()) {
    raise(Errc::invalid_argument, "the kernel takes {} arguments, but was given {}; pass each one",
          function.parameters.size(), operands.size());
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const detail::Operand& given = operands[i];
    const backend::Parameter& wanted = function.parameters[i];
    if (given.size != wanted.size || !fits(given.kind, wanted.kind)) {
      raise(
          Errc::invalid_argument,
          "argument {} is {} of {} bytes, but the kernel takes {} of {}; check the order, or cast "
          "it to the parameter's type",
          i + 1, name_of(given.kind), given.size, name_of(wanted.kind), wanted.size);
    }
    std::memcpy(packed + wanted.offset, given.value != nullptr ? given.value : &given.passed,
                given.size);
  }
}

}  // namespace peerlane::jit
