#pragma once

#include <cstdint>
#include <string>

namespace peerlane::backend {

/// NVTX ranges in the domain `peerlane`. Thread-safe. Without a profiler, it is false.
class Trace {
 public:
  Trace();

  explicit operator bool() const noexcept { return domain_ != nullptr; }

  /// A range of this thread, to which a profiler ascribes the driver calls within it.
  void push(const std::string& name) const noexcept;
  void pop() const noexcept;

  /// A range that any thread may end.
  [[nodiscard]] std::uint64_t start(const std::string& name) const noexcept;
  void end(std::uint64_t range) const noexcept;

 private:
  void* domain_ = nullptr;
};

}  // namespace peerlane::backend
