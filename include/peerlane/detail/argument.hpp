#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/launch.hpp>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace peerlane::detail {

/// What sort of value an argument or a kernel parameter is. The kernel compilers use these letters.
enum class Kind : char { pointer = 'p', floating = 'f', integer = 'i', other = 'o' };

/// One argument of a launch. It points into the caller's values, for the length of the call.
struct Argument {
  Kind kind = Kind::pointer;
  std::size_t size = sizeof(void*);
  const void* value = nullptr;  ///< Null for a buffer.
  const Buffer* passed = nullptr;
  const Buffer* touched = nullptr;
  bool reads = false;
  bool writes = false;
};

inline Argument argument(const Buffer& buffer) noexcept {
  return {.passed = &buffer, .touched = &buffer, .reads = true, .writes = true};
}

inline Argument argument(const BufferUse& use) noexcept {
  return {
      .passed = &use.passed, .touched = &use.touched, .reads = !use.writes, .writes = use.writes};
}

template <class T>
Argument argument(const T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_array_v<T>,
                "a kernel argument is a Buffer, in(...), out(...) or a trivially copyable value");
  constexpr Kind kind = std::is_pointer_v<T> || std::is_null_pointer_v<T> ? Kind::pointer
                        : std::is_floating_point_v<T>                     ? Kind::floating
                        : std::is_integral_v<T>                           ? Kind::integer
                                                                          : Kind::other;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer goes by value too
  return {.kind = kind, .size = sizeof(T), .value = std::addressof(value)};
}

}  // namespace peerlane::detail
