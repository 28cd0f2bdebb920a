#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/detail/element.hpp>
#include <peerlane/launch.hpp>
#include <peerlane/tensor.hpp>
#include <peerlane/tensor_map.hpp>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace peerlane::detail {

/// What sort of value an argument or a kernel parameter is. The kernel compilers use these letters.
enum class Kind : char { pointer = 'p', floating = 'f', integer = 'i', array = 'a', other = 'o' };

/// One argument of a launch. It points into the caller's values, for the length of the call.
struct Argument {
  Kind kind = Kind::pointer;
  std::size_t size = sizeof(void*);
  const void* value = nullptr;  ///< Null for a buffer.
  const Buffer* passed = nullptr;
  const Buffer* touched = nullptr;
  bool reads = false;
  bool writes = false;
  Element element{};  ///< Of a buffer.
  const Tensor* tensor = nullptr;
};

inline Argument argument(const Buffer& buffer) noexcept {
  return {.passed = &buffer, .touched = &buffer, .reads = true, .writes = true};
}

inline Argument argument(const BufferUse& use) noexcept {
  return {
      .passed = &use.passed, .touched = &use.touched, .reads = !use.writes, .writes = use.writes};
}

inline Argument argument(const Tensor& tensor) noexcept {
  return {.kind = Kind::array,
          .passed = &tensor.storage,
          .touched = &tensor.view,
          .reads = true,
          .writes = true,
          .tensor = &tensor};
}

inline Argument argument(const TensorMap& map) noexcept {
  return {.kind = Kind::other,
          .size = map.encoded().size(),
          .value = map.encoded().data(),
          .passed = &map.buffer(),
          .touched = &map.buffer(),
          .reads = true,
          .writes = true};
}

template <class Description>
Argument argument(const DescribedUse<Description>& use) noexcept {
  Argument described = argument(use.described);
  described.reads = !use.writes;
  described.writes = use.writes;
  return described;
}

template <class T>
Argument argument(const T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_array_v<T>,
                "a kernel argument is a Buffer, a Tensor, a TensorMap, in(...), out(...) or a "
                "trivially copyable value");
  constexpr Kind kind = std::is_pointer_v<T> || std::is_null_pointer_v<T> ? Kind::pointer
                        : std::is_floating_point_v<T>                     ? Kind::floating
                        : std::is_integral_v<T>                           ? Kind::integer
                                                                          : Kind::other;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer goes by value too
  return {.kind = kind, .size = sizeof(T), .value = std::addressof(value)};
}

}  // namespace peerlane::detail
