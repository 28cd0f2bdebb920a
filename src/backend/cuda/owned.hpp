#pragma once

#include <utility>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/stuck.hpp"

namespace peerlane::backend::cuda {

/// A driver handle, destroyed in its own context by `Driver::*Destroy`. Errors are ignored there:
/// the context may be lost, or the driver shut down. `Waits` if that waits for running kernels.
template <class Handle, auto Destroy, bool Waits = false>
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
    if (handle_ == Handle{}) return;
    const auto destroy = [handle = handle_] { (driver().*Destroy)(handle); };
    if constexpr (Waits) {
      run_or_defer(context_, destroy);
    } else {
      in_scope_if_possible(context_, destroy);
    }
  }

  [[nodiscard]] Handle get() const noexcept { return handle_; }
  [[nodiscard]] Handle release() noexcept { return std::exchange(handle_, {}); }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }

 private:
  CUcontext context_ = nullptr;
  Handle handle_{};
};

using OwnedEvent = Owned<CUevent, &Driver::cuEventDestroy>;
using OwnedStream = Owned<CUstream, &Driver::cuStreamDestroy>;
using OwnedModule = Owned<CUmodule, &Driver::cuModuleUnload, true>;

}  // namespace peerlane::backend::cuda
