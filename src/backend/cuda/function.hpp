#pragma once

#include <array>

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// A kernel, fully loaded into one context: a lazy load would stall its first launch.
class CudaFunction final : public Function {
 public:
  /// Its context is current, here and in `take_over`.
  CudaFunction(const Module& parent, CUfunction function, const std::optional<std::string>& kinds);

  /// For a kernel of our own module: opens all of the device's shared memory to it.
  void take_over(const DeviceInfo& device);

  [[nodiscard]] CUfunction handle() const noexcept { return function_; }
  /// Whether a graph's node can become this kernel by a plain rewrite.
  [[nodiscard]] bool chains() const noexcept { return chains_; }

 private:
  [[nodiscard]] std::uint32_t get(CUfunction_attribute attribute) const;

  CUfunction function_;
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
