// Device memory that crosses to another process. The two ends count as holders of the bytes alike,
// so neither is harmed when the other frees them or dies.
#pragma once

#include <cstdint>

#include "base/descriptor.hpp"
#include "base/extent.hpp"

namespace peerlane::backend {

/// What another process needs to map a segment.
struct Export {
  Descriptor file;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Another process's segment, which a context can read. Its end may wait for running kernels.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  [[nodiscard]] virtual Extent extent() const noexcept = 0;
};

/// This process's side, which frees the memory when it ends. Thread-safe.
class Segment : public Mapping {
 public:
  /// Every back end has segments of this size.
  static constexpr std::uint64_t min_bytes = std::uint64_t{2} << 20;

  /// For one of `Context::make_segment`. Throws `Error`.
  [[nodiscard]] virtual Export open() const = 0;
};

}  // namespace peerlane::backend
