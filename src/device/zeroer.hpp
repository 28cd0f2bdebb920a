#pragma once

#include <memory>
#include <mutex>

#include "backend/backend.hpp"

namespace peerlane::device {

/// Sets new memory of one device to zero, before any operation can know of it. It has a stream of
/// its own, so it waits for no queued work and counts against no limit. Thread-safe.
class Zeroer {
 public:
  explicit Zeroer(std::shared_ptr<backend::Context> context) : context_(std::move(context)) {}

  /// Returns once that is done, or with the fault that has ended the context. Throws if the driver
  /// refuses.
  [[nodiscard]] Failure zero(Extent extent, bool is_host_memory);

 private:
  const std::shared_ptr<backend::Context> context_;
  std::mutex mutex_;
  std::unique_ptr<backend::Stream> stream_;  ///< Made when first needed.
};

}  // namespace peerlane::device
