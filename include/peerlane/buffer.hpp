#pragma once

#include <peerlane/detail/fwd.hpp>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

namespace peerlane {

class Device;

/// A counted, thread-safe handle to bytes on one device. The memory lives until the last handle and
/// the last queued operation on it are gone, even past the runtime.
class Buffer {
 public:
  /// Belongs to no device; operations refuse it.
  Buffer() noexcept = default;

  [[nodiscard]] std::uint64_t size() const noexcept { return memory_ ? size_ : 0; }
  [[nodiscard]] Device device() const;

  /// The first byte, as the device's kernels address it.
  [[nodiscard]] void* address() const noexcept;

  /// A view of `bytes` bytes from `offset`. Throws `invalid_argument` if it would leave this one.
  [[nodiscard]] Buffer slice(std::uint64_t offset, std::uint64_t bytes) const;

  /// A view of elements at `origin + index[0] * byte_strides[0] + ...`, in that order with the last
  /// index fastest. It has strides of either sign, and lies within this buffer.
  [[nodiscard]] Buffer strided(const std::vector<std::uint64_t>& shape,
                               const std::vector<std::int64_t>& byte_strides,
                               std::uint64_t element_bytes, std::uint64_t origin = 0) const;

  /// A view of the blocks at `index * block_bytes`, in the order of `indices`. Throws
  /// `invalid_argument` if one would leave this buffer, and `resource_limit` past
  /// `Limits::view_pieces`.
  [[nodiscard]] Buffer blocks(std::uint64_t block_bytes, std::vector<std::uint64_t> indices) const;
  /// The same, for any range of integers.
  template <class Indices, class = std::enable_if_t<std::is_integral_v<std::remove_cvref_t<
                               decltype(*std::begin(std::declval<const Indices&>()))>>>>
  [[nodiscard]] Buffer blocks(std::uint64_t block_bytes, const Indices& indices) const {
    return blocks(block_bytes, std::vector<std::uint64_t>(std::begin(indices), std::end(indices)));
  }

  /// A view of the `sizes[i]` bytes at each `offsets[i]`, in that order. Throws as `blocks` does.
  [[nodiscard]] Buffer ranges(const std::vector<std::uint64_t>& offsets,
                              const std::vector<std::uint64_t>& sizes) const;

  /// Whether its bytes lie in order, without gaps. Only such a buffer is passed to a kernel.
  [[nodiscard]] bool contiguous() const noexcept { return !layout_; }

  /// The bytes themselves, of a contiguous buffer that is pinned or on `host`. Access through it is
  /// not ordered: wait for the operations on them first.
  [[nodiscard]] std::span<std::byte> in_place() const;

  /// Lets later operations read these bytes as they are, even if an earlier operation failed, or
  /// goes on to fail, to write them.
  void clear_failure() const;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Memory> memory_;
  std::shared_ptr<const detail::Layout> layout_;
  std::uint64_t offset_ = 0;  ///< In the memory, if there is no layout.
  std::uint64_t size_ = 0;
};

/// A view of one or more views, one after another. They belong to one device, and are all pinned or
/// all not; it keeps their memory alive.
[[nodiscard]] Buffer concat(std::span<const Buffer> views);
[[nodiscard]] inline Buffer concat(std::initializer_list<Buffer> views) {
  return concat(std::span(views.begin(), views.size()));
}

}  // namespace peerlane
