// What the copy kernels are told about the bytes that they move.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "views/selection.hpp"

namespace peerlane::kernels {

struct Copy {
  Address to = 0;
  Address from = 0;
  std::uint64_t bytes = 0;
};

/// Whether its table has 32 bits for each place, which halves what crosses the bus.
inline bool is_narrow(const Pattern& pattern) noexcept {
  return pattern.of_blocks && (pattern.place_bounds.end - 1) >> 32 == 0;
}

/// A selection, and where the GPU finds its table, if it has one: `places`, and then `starts`.
struct Operand {
  const Selection& bytes;
  Address table = 0;
  bool is_across_bus = false;  ///< The table is.
};

/// A selection, as copy.cu has it.
struct Side {
  struct Divisor {
    explicit Divisor(std::uint64_t number = 1)
        : value(number), inverse(~std::uint64_t{0} / number) {}

    std::uint64_t value;
    std::uint64_t inverse;
  };
  enum Kind : std::uint32_t { flat, lattice, table, narrow_table, ragged, repeated };

  explicit Side(std::uint64_t pattern) : kind(repeated), origin(pattern) {}

  explicit Side(Operand operand) : first(operand.bytes.range.begin), places(operand.table) {
    const Pattern* const pattern = operand.bytes.pattern.get();
    if (pattern == nullptr) return;
    kind = !pattern->is_table() ? lattice : pattern->run_bytes != 0 ? table : ragged;
    if (is_narrow(*pattern)) kind = narrow_table;
    origin = pattern->origin;
    if (kind != ragged) run = Divisor(pattern->run_bytes);
    unit = pattern->unit;
    runs = pattern->places.size();
    starts = places + runs * sizeof(std::uint64_t);
    for (const auto [count, stride] : pattern->dimensions) {
      counts[rank] = Divisor(count);
      strides[rank++] = stride;
    }
  }

  Kind kind = flat;
  std::uint32_t rank = 0;
  std::uint64_t first = 0;
  std::uint64_t origin = 0;
  Divisor run;
  Address places = 0;
  Address starts = 0;
  std::uint64_t unit = 0;
  std::uint64_t runs = 0;
  std::array<Divisor, Pattern::max_rank> counts;
  std::array<std::int64_t, Pattern::max_rank> strides{};
};

/// The widest access, up to 16 bytes, that suits every run.
inline unsigned word_of(const Selection& bytes) noexcept {
  const std::uint64_t all =
      bytes.range.begin | bytes.range.end | (bytes.pattern ? bytes.pattern->alignment : 0);
  return 1U << std::countr_zero(all | 16);
}

}  // namespace peerlane::kernels
