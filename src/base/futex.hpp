// `std::atomic::wait` takes no deadline.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.hpp"

namespace peerlane {

/// Sleeps while `word` holds `expected`, at most until `deadline`. May return early.
void futex_wait(const std::atomic<std::uint32_t>& word, std::uint32_t expected,
                Time deadline) noexcept;

void futex_wake_all(const std::atomic<std::uint32_t>& word) noexcept;

}  // namespace peerlane
