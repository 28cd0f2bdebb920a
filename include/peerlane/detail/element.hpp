#pragma once

#include <cstdint>

namespace peerlane::detail {

/// The scalar type of an array's elements. By default it is unknown, as that of a `Buffer`, a
/// vector type or a struct is.
struct Element {
  /// DLPack's type codes. Those from 7 on are its small floating-point formats.
  enum Code : std::uint8_t {
    signed_integer = 0,
    unsigned_integer = 1,
    floating = 2,
    bfloat = 4,
    complex = 5,
    boolean = 6,
    /// Added to a code if the byte order is not this machine's.
    byte_swapped = 128,
  };

  std::uint8_t code = 0;
  std::uint8_t bytes = 0;  ///< 0 if unknown.

  friend constexpr bool operator==(Element, Element) noexcept = default;
};

}  // namespace peerlane::detail
