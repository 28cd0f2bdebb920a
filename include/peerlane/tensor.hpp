#pragma once

#include <peerlane/buffer.hpp>

#include <cstdint>
#include <utility>
#include <vector>

namespace peerlane {

/// Elements with a shape. As a launch argument it becomes a `peerlane::TensorSpan`, and touches
/// `view`. Dimensions go from the outermost to the innermost.
struct Tensor {
  /// Its elements in order, without padding: for reads, writes and transfers.
  Buffer view{};
  /// With the padding, and so contiguous: for a kernel's pointer, as `in(storage, view)`.
  Buffer storage{};
  std::vector<std::uint64_t> shape{};
  /// In bytes.
  std::vector<std::int64_t> strides{};
};

/// The tensor whose view is `storage.strided(shape, byte_strides, element_bytes, origin)`.
inline Tensor tensor(const Buffer& storage, const std::vector<std::uint64_t>& shape,
                     const std::vector<std::int64_t>& byte_strides, std::uint64_t element_bytes,
                     std::uint64_t origin = 0) {
  return {storage.strided(shape, byte_strides, element_bytes, origin), storage, shape,
          byte_strides};
}

namespace detail {

/// An argument that describes a buffer, with a declared use: what `in` and `out` return.
template <class Description>
struct DescribedUse {
  Description described;
  bool writes = false;
};

}  // namespace detail

inline detail::DescribedUse<Tensor> in(Tensor tensor) { return {std::move(tensor), false}; }
inline detail::DescribedUse<Tensor> out(Tensor tensor) { return {std::move(tensor), true}; }

}  // namespace peerlane
