// Launch shapes for common kinds of work, beside `elementwise`. Their grids have one dimension, and
// are cut off at its limit: a kernel steps through its pieces of work by `gridDim.x`.
#pragma once

#include <peerlane/launch.hpp>

#include <algorithm>
#include <cstdint>

namespace peerlane {
namespace detail {

constexpr std::uint64_t pieces(std::uint64_t count, std::uint64_t each) noexcept {
  return count / each + (count % each != 0 ? 1 : 0);
}

constexpr std::uint64_t blocks(std::uint64_t across, std::uint64_t down = 1) noexcept {
  constexpr std::uint64_t most = 0x7fffffff;
  return std::min(std::min(across, most) * std::min(down, most), most);
}

}  // namespace detail

/// Blocks of 256 threads, each to leave one partial result of `count` values: at least one block,
/// and few enough for one more to combine.
constexpr Shape reduction(std::uint64_t count) noexcept {
  return {.grid = std::clamp<std::uint64_t>(detail::pieces(count, 4096), 1, 4096), .block = 256};
}

/// A block for each row, of whole warps, with a thread for each four columns up to 1,024 threads.
constexpr Shape rowwise(std::uint64_t rows, std::uint64_t columns) noexcept {
  return {.grid = detail::blocks(rows),
          .block = std::clamp<std::uint64_t>(detail::pieces(columns, 128), 1, 32) * 32};
}

/// A block of 32 x 8 threads for each tile of 64 x 64 elements, as a transpose wants.
constexpr Shape tiled(std::uint64_t rows, std::uint64_t columns) noexcept {
  return {.grid = detail::blocks(detail::pieces(rows, 64), detail::pieces(columns, 64)),
          .block = {32, 8}};
}

/// For each of `outer` slices, a block of 32 x 8 threads for each 32 of its `inner` columns: x goes
/// across them, and y along the axis that is reduced.
constexpr Shape axis_reduction(std::uint64_t outer, std::uint64_t inner) noexcept {
  return {.grid = detail::blocks(outer, detail::pieces(inner, 32)), .block = {32, 8}};
}

}  // namespace peerlane
