#pragma once

#include <array>

#include "backend/backend.hpp"
#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {

/// A kernel, fully loaded into one context: a lazy load would stall its first launch.
class CudaFunction final : public Function {
 public:
  CudaFunction(CUcontext context, const DeviceInfo& device, const Image& image);

  [[nodiscard]] CUfunction handle() const noexcept { return function_; }
  /// Whether a graph's node can become this kernel by a plain rewrite.
  [[nodiscard]] bool chains() const noexcept { return chains_; }

 private:
  OwnedModule module_;
  CUfunction function_ = nullptr;
  bool chains_ = false;
};

/// A launch as the driver takes it. It points into itself.
struct DriverLaunch {
  explicit DriverLaunch(const Launch& launch);
  DriverLaunch(const DriverLaunch&) = delete;
  DriverLaunch& operator=(const DriverLaunch&) = delete;
  ~DriverLaunch() = default;

  std::size_t size;
  std::array<void*, 5> packed;
  CUDA_KERNEL_NODE_PARAMS node{};
};

}  // namespace peerlane::backend::cuda
