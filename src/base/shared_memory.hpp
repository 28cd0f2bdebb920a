// Host memory that processes share by descriptor. It has no name, so nothing is left of it however
// they end; and it cannot shrink, so one cannot make another's access fault.
#pragma once

#include <cstdint>

#include "base/descriptor.hpp"
#include "base/extent.hpp"

namespace peerlane {

/// An empty file. Throws `unavailable`, as all here do.
Descriptor make_shared_file(const char* label);
void grow_shared_file(const Descriptor& file, std::uint64_t bytes);

/// Pages of such a file, which may have come from anyone.
class SharedMemory {
 public:
  enum class Access { read, write };

  SharedMemory(const Descriptor& file, std::uint64_t offset, std::uint64_t bytes, Access access);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] Extent extent() const noexcept { return extent_; }

 private:
  Extent extent_;
};

}  // namespace peerlane
