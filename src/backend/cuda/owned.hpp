#pragma once

#include <utility>

#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// A driver handle, destroyed in its own context by `Driver::*Destroy`. Errors are ignored there:
/// the context may be lost, or the driver shut down.
template <class Handle, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(CUcontext context, Handle handle) : context_(context), handle_(handle) {}
  Owned(Owned&& other) noexcept
      : context_(other.context_), handle_(std::exchange(other.handle_, {})) {}
  Owned& operator=(Owned&& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() {
    if (handle_ != Handle{}) in_scope_if_possible(context_, [&] { (driver().*Destroy)(handle_); });
  }

  [[nodiscard]] Handle get() const noexcept { return handle_; }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }

 private:
  CUcontext context_ = nullptr;
  Handle handle_{};
};

using OwnedEvent = Owned<CUevent, &Driver::cuEventDestroy>;
using OwnedStream = Owned<CUstream, &Driver::cuStreamDestroy>;
using OwnedModule = Owned<CUmodule, &Driver::cuModuleUnload>;

}  // namespace peerlane::backend::cuda
