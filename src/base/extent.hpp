#pragma once

#include <algorithm>
#include <cstdint>

namespace peerlane {

/// A place in the one address space that the host and all devices share.
using Address = std::uint64_t;

inline Address address_of(const void* pointer) noexcept {
  return reinterpret_cast<Address>(pointer);
}

inline void* pointer_to(Address address) noexcept {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// `unit` is a power of two, and the result fits.
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) noexcept {
  return (value + unit - 1) & ~(unit - 1);
}

/// The bytes from `begin` up to, but without, `end`.
struct Extent {
  Address begin = 0;
  Address end = 0;

  [[nodiscard]] std::uint64_t size() const noexcept { return end - begin; }
  [[nodiscard]] bool empty() const noexcept { return begin == end; }
  [[nodiscard]] bool overlaps(Extent other) const noexcept {
    return begin < other.end && other.begin < end && !empty() && !other.empty();
  }
  [[nodiscard]] bool contains(Extent other) const noexcept {
    return begin <= other.begin && other.end <= end;
  }
  /// The bytes that both have.
  [[nodiscard]] Extent within(Extent other) const noexcept {
    const Extent common{std::max(begin, other.begin), std::min(end, other.end)};
    return common.begin < common.end ? common : Extent{};
  }
  friend bool operator==(Extent, Extent) = default;
};

}  // namespace peerlane
