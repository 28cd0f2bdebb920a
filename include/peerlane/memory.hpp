#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/tensor.hpp>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace peerlane {

/// Of what the pools hand out: powers of two from 16 to 4096.
struct Alignment {
  std::uint64_t device = 256;
  std::uint64_t pinned = 256;
};

struct AllocateOptions {
  /// For what lives long, such as weights: memory of exactly this size, which shares no slab.
  bool persistent = false;
  /// Host memory that the device can reach, and `Buffer::in_place` shows.
  bool pinned = false;
};

/// One pool. What is reserved and neither in use nor padding is free.
struct PoolUsage {
  std::uint64_t allocations = 0;
  std::uint64_t bytes_in_use = 0;
  std::uint64_t padding_bytes = 0;
  std::uint64_t reserved_bytes = 0;
};

struct MemoryUsage {
  PoolUsage device{};
  /// Pinned buffers, and the bytes of reads and writes.
  PoolUsage pinned{};
};

/// What `Device::allocate_tensors` takes. Dimensions go from the outermost to the innermost.
struct TensorSpec {
  std::vector<std::uint64_t> shape{};
  std::uint64_t element_bytes = 1;
  /// Pads each innermost row, so that all start at the pool's alignment.
  bool pitched = false;
  /// If not empty, its contents, without padding.
  std::span<const std::byte> data{};
};

/// One part of a batched `write`.
struct WritePart {
  Buffer to{};
  std::span<const std::byte> bytes{};
};

}  // namespace peerlane
