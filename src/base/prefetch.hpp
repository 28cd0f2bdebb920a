#pragma once

#include <cstddef>

#include "base/extent.hpp"

namespace peerlane {

inline constexpr std::size_t cache_line = 64;

/// Asks for the memory from `first` up to `last`, to write it. Fetching a line that another core
/// wrote takes about 0.1 µs; met one by one, twenty of them are a fifth of a small transfer.
inline void prefetch(const void* first, const void* last) noexcept {
  for (Address line = address_of(first) & ~(cache_line - 1); line < address_of(last);
       line += cache_line) {
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(line));  // The builtin needs -mprfchw for this.
#else
    __builtin_prefetch(pointer_to(line), 1);
#endif
  }
}

template <class T>
void prefetch(const T& object) noexcept {
  prefetch(&object, &object + 1);
}

}  // namespace peerlane
