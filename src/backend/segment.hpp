// Device memory that crosses to another process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/extent.hpp"

namespace peerlane::backend {

/// How other processes can map a piece of memory.
enum class Sharing : std::uint8_t {
  none,
  /// By descriptors. Both ends hold the bytes alike, so neither is harmed when the other frees them
  /// or dies.
  descriptors,
  /// By one of CUDA's IPC handles. The owner must not free it before all others have unmapped it,
  /// and unmapping it waits for running kernels.
  ipc_handle,
};

/// What another process needs to map a segment: its parts in a row, or else an IPC handle.
struct Export {
  /// As many descriptors as one message of a Unix socket takes, and a few less.
  static constexpr std::size_t max_parts = 250;

  std::vector<Descriptor> files;
  std::vector<std::uint64_t> part_bytes;  ///< For each of `files`.
  std::uint64_t offset = 0;               ///< In the only file of a `host` device.
  std::uint64_t bytes = 0;
  std::string ipc_handle{};
};

/// Another process's segment, in this one's addresses.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  [[nodiscard]] virtual Extent extent() const noexcept = 0;
};

/// This process's side. One that a context has made frees the memory when it ends. Thread-safe.
class Segment : public Mapping {
 public:
  /// Every back end has segments of this size.
  static constexpr std::uint64_t min_bytes = std::uint64_t{2} << 20;

  /// For one of `Context::make_segment` or `Context::share`. Throws `Error`.
  [[nodiscard]] virtual Export open() const = 0;
};

/// Whole allocations of the application's, in a row.
class ApplicationSegment : public Segment {
 public:
  /// Differs from that of other memory, even at the same addresses.
  [[nodiscard]] virtual std::uint64_t identity() const noexcept = 0;
};

/// For a segment of one part.
inline Export export_of(Descriptor file, std::uint64_t offset, std::uint64_t bytes) {
  Export memory{{}, {bytes}, offset, bytes};
  memory.files.push_back(std::move(file));
  return memory;
}

}  // namespace peerlane::backend
