#pragma once

#include <peerlane/kernel.hpp>

#include <cstdint>

#include "backend/backend.hpp"

namespace peerlane::kernels {

/// A word of pinned memory, and the value that says "done" there.
struct Signal {
  Address flag = 0;
  std::uint64_t value = 0;
};

/// A copy within one GPU that tells the host itself when it is done, which the host then learns
/// 2 µs sooner than from an event.
struct SmallCopy {
  static constexpr std::uint64_t most_bytes = 16 << 10;

  static backend::Unit unit();
  static void launch(backend::Stream& stream, const backend::Function& function, Address to,
                     Extent from, Signal signal);
};

}  // namespace peerlane::kernels
