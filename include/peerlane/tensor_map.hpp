// Tensor maps: what the Tensor Memory Accelerator (TMA) of a GPU reads and writes through. Lists go
// from the outermost dimension to the innermost, which is the reverse of the driver's order.
#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/tensor.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

namespace peerlane {

/// May gain members.
enum class MapType {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f16,
  bf16,
  tf32,
  f32,
  f64,
  fp4,  ///< This and the next two take a byte each.
  fp6,
  fp8,
  packed_fp4,  ///< Two to a byte; sizes count the values.
};

enum class Interleave { none = 0, bytes16 = 16, bytes32 = 32 };
enum class Swizzle { none = 0, bytes32 = 32, bytes64 = 64, bytes128 = 128 };
enum class L2Promotion { none = 0, bytes64 = 64, bytes128 = 128, bytes256 = 256 };
/// What a load gives outside the tensor.
enum class OutOfBounds { zero, nan };

/// Each copy moves a box of so many elements.
struct Tiled {
  std::vector<std::uint32_t> box{};
};

/// For a tensor of shape N[D][H]WC: each copy loads `channels` of each of `pixels` pixels.
struct Im2col {
  /// For each of [D][H]W, the offsets of the bounding box from the first and the last pixel.
  std::vector<int> lower_corner{};
  std::vector<int> upper_corner{};
  std::uint32_t channels = 0;
  std::uint32_t pixels = 0;
};

/// The same, along W alone.
struct WideIm2col {
  int lower_corner = 0;
  int upper_corner = 0;
  std::uint32_t channels = 0;
  std::uint32_t pixels = 0;
  /// For `.im2col::w::128` loads, which take no count of pixels.
  bool w128 = false;
};

/// What `Device::tensor_map` takes.
struct TensorMapSpec {
  MapType type = MapType::f32;
  std::vector<std::uint64_t> shape{};
  /// In bytes, of each dimension but the innermost. Empty for a tensor without padding.
  std::vector<std::int64_t> strides{};
  std::variant<Tiled, Im2col, WideIm2col> format{};
  /// The step through each dimension, from 1 to 8. Empty for all 1.
  std::vector<std::uint32_t> element_strides{};
  /// With one, the innermost dimension counts slices of so many bytes.
  Interleave interleave = Interleave::none;
  Swizzle swizzle = Swizzle::none;
  L2Promotion l2_promotion = L2Promotion::none;
  OutOfBounds fill = OutOfBounds::zero;
};

/// A launch argument for a `const __grid_constant__ CUtensorMap` or `peerlane::TensorMap`. It keeps
/// its buffer alive, and a launch touches that buffer as if it had been passed.
class TensorMap {
 public:
  using Encoded = std::array<std::byte, 128>;

  /// Describes nothing; `launch` refuses it.
  TensorMap() noexcept = default;

  [[nodiscard]] const Buffer& buffer() const noexcept { return buffer_; }
  /// The `CUtensorMap`. A copy of it neither orders work nor keeps the buffer.
  [[nodiscard]] const Encoded& encoded() const noexcept { return encoded_; }

 private:
  friend class Device;

  Buffer buffer_;
  Encoded encoded_{};
};

inline detail::DescribedUse<TensorMap> in(TensorMap map) { return {std::move(map), false}; }
inline detail::DescribedUse<TensorMap> out(TensorMap map) { return {std::move(map), true}; }

}  // namespace peerlane
