#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "backend/backend.hpp"

namespace peerlane::backend::host {

class GridRunner;

/// The first kernel fault of a `host` device. As on a GPU, nothing runs after it. Thread-safe.
class Health {
 public:
  void fail(const char* reason);
  [[nodiscard]] Failure fault() const { return failed_ ? fault_ : Failure{}; }

 private:
  std::once_flag once_;
  Failure fault_;
  std::atomic<bool> failed_{false};
};

/// Makes the calling thread wait for a fence of a `host` stream.
void wait_for(const Fence& fence);

/// A stream that is a thread, started when first needed.
std::unique_ptr<Stream> make_stream(std::shared_ptr<GridRunner> runner, Health& health,
                                    std::function<void()> on_fence);

}  // namespace peerlane::backend::host
