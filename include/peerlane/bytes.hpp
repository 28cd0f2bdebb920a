#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

namespace peerlane {

/// Immutable values in host memory: a contiguous range that owns them. Copies share them, and they
/// outlive the runtime.
template <class T>
class Values {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Values() = default;
  Values(std::shared_ptr<const T> data, std::size_t size) noexcept
      : data_(std::move(data)), size_(size) {}

  [[nodiscard]] const T* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] const T* begin() const noexcept { return data(); }
  [[nodiscard]] const T* end() const noexcept { return data() + size_; }
  const T& operator[](std::size_t index) const noexcept { return data()[index]; }

  /// The whole values of `U` in the same bytes. It owns them too, so `read(x).get().as<float>()` is
  /// safe to keep.
  template <class U>
  [[nodiscard]] Values<U> as() const noexcept {
    return {std::reinterpret_pointer_cast<const U>(data_), size_ * sizeof(T) / sizeof(U)};
  }

 private:
  std::shared_ptr<const T> data_;
  std::size_t size_ = 0;
};

/// The result of a `read`, aligned to 16 bytes or more.
using Bytes = Values<std::byte>;

}  // namespace peerlane
