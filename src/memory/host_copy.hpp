// Copies between a view and packed host memory.
#pragma once

#include <cstddef>
#include <span>

#include "backend/backend.hpp"
#include "base/layout.hpp"

namespace peerlane::memory {

using backend::Direction;

/// For a view of the stream's device; `host` is pinned.
void enqueue_copy(backend::Stream& stream, Direction direction, const Selection& view,
                  Address host);

/// For a view of host memory, on this thread. An upload writes the view.
void copy_now(Direction direction, const Selection& view, Address host) noexcept;

/// A `memcpy` that takes several cores for a large block: one cannot keep a bus busy.
void copy_in_parallel(std::byte* to, std::span<const std::byte> from);

}  // namespace peerlane::memory
