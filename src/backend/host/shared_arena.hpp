#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "backend/segment.hpp"
#include "base/shared_memory.hpp"

namespace peerlane::backend::host {

/// Makes a context's segments of host memory, all in one sparse file, so that they take one
/// descriptor. No part of the file is used twice. Thread-safe, and it outlives them.
class SharedArena {
 public:
  /// Null for so few bytes that a page of their own would be waste. Throws `unavailable`.
  std::shared_ptr<Segment> make_segment(std::uint64_t bytes);

  [[nodiscard]] const Descriptor& file() const noexcept { return file_; }
  /// Gives that part of the file back to the system.
  void free(Extent part) noexcept;

 private:
  std::mutex mutex_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::map<std::uint64_t, std::uint64_t> holes_;  ///< From each start to its end.
  std::uint64_t last_swept_ = 0;
};

/// Once its exporter has freed a segment, it reads as zeros here.
std::unique_ptr<Mapping> map_segment(const Export& memory,
                                     SharedMemory::Access access = SharedMemory::Access::read);

}  // namespace peerlane::backend::host
