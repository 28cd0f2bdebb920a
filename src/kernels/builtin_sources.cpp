#include "kernels/builtin_sources.hpp"

#include <array>

#include "base/failure.hpp"
#include "embedded/builtins.hpp"

namespace peerlane::kernels {
namespace {

// In the order of their enumerations.
constexpr std::array type_names{"f32", "f16", "bf16"};
constexpr std::array unary_formulas{"a",
                                    "-a",
                                    "fabsf(a)",
                                    "a * a",
                                    "1 / a",
                                    "sqrtf(a)",
                                    "rsqrtf(a)",
                                    "expf(a)",
                                    "logf(a)",
                                    "sinf(a)",
                                    "cosf(a)",
                                    "tanhf(a)",
                                    "1 / (1 + expf(-a))",
                                    "a < 0 ? 0 : a",
                                    "0.5f * a * (1 + erff(a * 0.70710678f))",
                                    "a / (1 + expf(-a))"};
constexpr std::array binary_formulas{"a + b", "a - b",         "a * b",
                                     "a / b", "Max::of(a, b)", "Min::of(a, b)"};
constexpr std::array reduction_names{"Sum", "Max", "Min"};
constexpr std::array row_names{"softmax", "layer_norm", "rms_norm"};

template <std::size_t Count, class Enum>
const char* pick(const std::array<const char*, Count>& table, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= Count)
    raise(Errc::invalid_argument, "{} is no type or operation; use the enumerations' names",
          static_cast<int>(value));
  return table[index];
}

}  // namespace

KernelSource Variant::source() const {
  return {.source = fmt::format("{}{}", embedded::values, text),
          .entry = entry,
          .name = "builtins.cu",
          .defines = {{"FORMULA", std::string(formula)}}};
}

std::uint64_t size_of(DataType type) {
  return std::string_view(pick(type_names, type)).ends_with("32") ? 4 : 2;
}

Variant unary(Unary operation, DataType from, DataType to, std::uint64_t pack) {
  return {embedded::elementwise,
          fmt::format("elementwise<{}, {}, {}, false>", pick(type_names, from),
                      pick(type_names, to), pack),
          pick(unary_formulas, operation)};
}

Variant binary(Binary operation, DataType type, std::uint64_t pack) {
  return {embedded::elementwise,
          fmt::format("elementwise<{0}, {0}, {1}, true>", pick(type_names, type), pack),
          pick(binary_formulas, operation)};
}

Variant reduce(Reduction operation, DataType type, bool columns, std::uint64_t pack) {
  return {embedded::reduce,
          fmt::format("reduce_{}<{}, {}, {}>", columns ? "columns" : "rows",
                      pick(reduction_names, operation), pick(type_names, type), pack)};
}

Variant each_row(RowKind kind, DataType type, std::uint64_t pack, bool held) {
  return {embedded::rows, fmt::format("each_row<{}, {}, {}, {}>", pick(row_names, kind),
                                      pick(type_names, type), pack, held)};
}

Variant transpose(DataType type) {
  return {embedded::transpose,
          size_of(type) == 4 ? "transpose<unsigned>" : "transpose<unsigned short>"};
}

}  // namespace peerlane::kernels
