#pragma once

#include <peerlane/detail/fwd.hpp>

#include <cstdint>
#include <memory>

namespace peerlane {

class Device;

/// A counted, thread-safe handle to bytes on one device. The memory lives until the last handle and
/// the last queued operation on it are gone, even past the runtime.
class Buffer {
 public:
  /// Belongs to no device; operations refuse it.
  Buffer() noexcept = default;

  [[nodiscard]] std::uint64_t size() const noexcept { return memory_ ? size_ : 0; }
  [[nodiscard]] Device device() const;

  /// The first byte, as the device's kernels address it.
  [[nodiscard]] void* address() const noexcept;

  /// A view of `bytes` bytes from `offset`. Throws `invalid_argument` if it would leave this one.
  [[nodiscard]] Buffer slice(std::uint64_t offset, std::uint64_t bytes) const;

  /// Lets later operations read these bytes as they are, even if an earlier operation failed, or
  /// goes on to fail, to write them.
  void clear_failure() const;

 private:
  friend struct detail::Handles;

  std::shared_ptr<detail::Memory> memory_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
};

}  // namespace peerlane
