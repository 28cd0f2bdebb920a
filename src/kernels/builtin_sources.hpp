// The source and the entry of each variant of the built-in kernels. `pack` is how many elements
// move as one access. Each throws `invalid_argument` for a value outside its enumeration.
#pragma once

#include <peerlane/builtins.hpp>
#include <peerlane/kernel.hpp>

#include <cstdint>
#include <string>
#include <string_view>

namespace peerlane::kernels {

struct Variant {
  std::string_view text;
  std::string entry;
  std::string_view formula{};

  [[nodiscard]] KernelSource source() const;
};

enum class RowKind { softmax, layer_norm, rms_norm };

std::uint64_t size_of(DataType type);

Variant unary(Unary operation, DataType from, DataType to, std::uint64_t pack);
Variant binary(Binary operation, DataType type, std::uint64_t pack);
Variant reduce(Reduction operation, DataType type, bool columns, std::uint64_t pack);
Variant each_row(RowKind kind, DataType type, std::uint64_t pack, bool held);
Variant transpose(DataType type);

}  // namespace peerlane::kernels
