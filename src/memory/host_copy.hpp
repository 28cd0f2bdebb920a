// Copies within host memory.
#pragma once

#include <cstddef>
#include <span>

#include "views/selection.hpp"

namespace peerlane::memory {

// These two work on this thread.
void copy_now(const Selection& to, const Selection& from) noexcept;
/// `pattern` is the first 8 bytes of the endless sequence that is laid over `to`.
void fill_now(const Selection& to, std::uint64_t pattern) noexcept;

/// A `memcpy` that takes several cores for a large block: one cannot keep a bus busy.
void copy_in_parallel(std::byte* to, std::span<const std::byte> from);

}  // namespace peerlane::memory
