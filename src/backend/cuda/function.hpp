#pragma once

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A kernel, fully loaded into one context: a lazy load would stall its first launch.
class CudaFunction final : public Function {
 public:
  CudaFunction(CUcontext context, const DeviceInfo& device, const Image& image);

  [[nodiscard]] CUfunction handle() const noexcept { return function_; }

 private:
  OwnedModule module_;
  CUfunction function_ = nullptr;
};

}  // namespace peerlane::backend::cuda
