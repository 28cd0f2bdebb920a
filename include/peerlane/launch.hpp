#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/stream.hpp>

#include <concepts>
#include <cstdint>
#include <utility>

namespace peerlane {

/// An extent of up to three dimensions: `256`, `{16, 16}` or `{8, 8, 4}`, of any integer types.
struct Dim3 {
  constexpr Dim3() noexcept = default;
  template <std::integral X, std::integral Y = int, std::integral Z = int>
  constexpr Dim3(X width, Y height = 1, Z depth = 1) noexcept
      : x(static_cast<std::uint64_t>(width)),
        y(static_cast<std::uint64_t>(height)),
        z(static_cast<std::uint64_t>(depth)) {}

  std::uint64_t x = 1;
  std::uint64_t y = 1;
  std::uint64_t z = 1;

  friend constexpr bool operator==(const Dim3&, const Dim3&) noexcept = default;
};

/// How a kernel is launched. An empty grid is valid and touches nothing.
struct Shape {
  Dim3 grid{};
  Dim3 block{};
  /// Dynamic shared memory of each block.
  std::uint64_t shared_bytes = 0;
  /// The launch starts after what this stream holds at the call.
  Stream stream{};
  /// Blocks in a thread-block cluster; each size divides the grid's. A kernel that declares
  /// `__cluster_dims__` needs none here.
  Dim3 cluster{};
  /// All blocks run at once, so the kernel may synchronise its grid. They must all fit.
  bool cooperative = false;
  /// Programmatic dependent launch, where the device has it: the kernel may begin before the one
  /// ahead of it has ended, and must call `cudaGridDependencySynchronize()` before it touches
  /// memory.
  bool programmatic = false;
};

/// One thread for each of `count` elements, in blocks of 256. The last block may overhang, so the
/// kernel checks its index.
constexpr Shape elementwise(std::uint64_t count) noexcept {
  constexpr std::uint64_t block = 256;
  return {.grid = count / block + (count % block != 0 ? 1 : 0), .block = block};
}

namespace detail {

/// A buffer argument with a declared use: what `in` and `out` return.
struct BufferUse {
  Buffer passed;
  Buffer touched;
  bool writes = false;
};

}  // namespace detail

/// Passes `buffer` to a kernel that reads `view`, a part of it, and touches no other byte of it.
inline detail::BufferUse in(Buffer buffer, Buffer view) noexcept {
  return {std::move(buffer), std::move(view), false};
}

/// Passes `buffer` to a kernel that only reads it.
inline detail::BufferUse in(const Buffer& buffer) noexcept { return in(buffer, buffer); }

/// Passes `buffer` to a kernel that writes every byte of `view`, a part of it, without reading it
/// first, and touches no other byte of it.
inline detail::BufferUse out(Buffer buffer, Buffer view) noexcept {
  return {std::move(buffer), std::move(view), true};
}

/// Passes `buffer` to a kernel that writes every byte of it without reading it first.
inline detail::BufferUse out(const Buffer& buffer) noexcept { return out(buffer, buffer); }

}  // namespace peerlane
