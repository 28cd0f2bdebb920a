#pragma once

#include <array>

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {

/// A kernel, fully loaded into one context: a lazy load would stall its first launch.
class CudaFunction final : public Function {
 public:
  /// Its context is current, here and in `take_over`.
  CudaFunction(const Module& parent, CUcontext context, const DeviceInfo& device,
               CUfunction function, const std::optional<std::u32string>& kinds);

  /// For a kernel of our own module: opens all of the device's shared memory and cluster sizes to
  /// it.
  void take_over();

  [[nodiscard]] std::uint64_t largest_cluster(Geometry geometry) const override;
  [[nodiscard]] std::uint64_t resident_blocks(Geometry geometry) const override;

  [[nodiscard]] CUfunction handle() const noexcept { return function_; }
  /// Whether a graph's node can become this kernel by a plain rewrite.
  [[nodiscard]] bool chains() const noexcept { return chains_; }

 private:
  [[nodiscard]] std::uint32_t get(CUfunction_attribute attribute) const;

  CUcontext context_;
  const DeviceInfo& device_;
  CUfunction function_;
  bool chains_ = false;
};

/// A geometry with its launch attributes, as the driver takes it. It points into itself.
struct DriverConfig {
  DriverConfig(const Geometry& geometry, CUstream stream);
  DriverConfig(const DriverConfig&) = delete;
  DriverConfig& operator=(const DriverConfig&) = delete;
  ~DriverConfig() = default;

  std::array<CUlaunchAttribute, 3> attributes{};
  CUlaunchConfig config{};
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
