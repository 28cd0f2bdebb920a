#pragma once

#include <peerlane/stream.hpp>

#include <optional>

#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// One of the caller's streams, whose context is current on this thread for the life of the object.
class CallersStream {
 public:
  /// `own`, a context of `gpu`, gives a default stream its meaning where the thread does not.
  /// Throws `invalid_argument` for a stream that is being captured, unless it `may_capture`.
  CallersStream(peerlane::Stream given, CUcontext own, CUdevice gpu, bool may_capture = false);

  [[nodiscard]] CUstream handle() const noexcept { return handle_; }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }

 private:
  CUstream handle_;
  CUcontext context_ = nullptr;
  std::optional<Scope> resolving_;
  std::optional<Scope> inner_;
};

}  // namespace peerlane::backend::cuda
