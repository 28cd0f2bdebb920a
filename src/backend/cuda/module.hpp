#pragma once

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

class CudaModule final : public Module {
 public:
  CudaModule(CUcontext context, const DeviceInfo& device, const Image& image);
  /// Stands for the application's module, and changes nothing of it.
  CudaModule(CUcontext context, const DeviceInfo& device, NativeKernel native);

  void call(const std::function<void(void*)>& hook) const override;

 private:
  CUcontext context_;
  OwnedModule module_;
};

}  // namespace peerlane::backend::cuda
