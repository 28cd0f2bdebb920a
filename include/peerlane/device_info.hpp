#pragma once

#include <peerlane/data_type.hpp>
#include <peerlane/launch.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace peerlane {

/// A tensor-core (WMMA) product of an m x k and a k x n matrix.
struct MatrixProduct {
  DataType input = DataType::f16;
  DataType accumulator = DataType::f32;
  std::uint32_t m = 16;
  std::uint32_t n = 16;
  std::uint32_t k = 16;

  friend bool operator==(const MatrixProduct&, const MatrixProduct&) noexcept = default;
};

/// What a device's kernels and launches may use.
struct Features {
  /// The threads that shuffle and vote together.
  std::uint32_t warp_size = 32;
  /// `__match_any_sync`.
  bool warp_match = false;
  /// `__reduce_add_sync` and its kin.
  bool warp_reduce = false;
  bool cooperative_launch = false;
  bool clusters = false;
  bool programmatic_launch = false;
  /// Tiled and im2col.
  bool tensor_maps = false;
  /// Wide im2col, and packed fp4.
  bool wide_tensor_maps = false;
  std::vector<MatrixProduct> wmma{};
};

/// What a device is, and the limits of a launch on it.
struct DeviceInfo {
  /// As `RuntimeOptions::devices` takes it: `cuda:0`, `cuda:0/private`, `host`.
  std::string name{};
  std::string model{};
  /// `GPU-...`; empty for `host`.
  std::string uuid{};
  /// What kernels are compiled for: `sm_90`, `host`.
  std::string architecture{};
  std::uint64_t memory_bytes = 0;
  /// Streaming multiprocessors, or the threads that run a `host` kernel's blocks.
  std::uint32_t multiprocessors = 0;
  Dim3 max_grid{};
  Dim3 max_block{};
  std::uint32_t max_block_threads = 0;
  /// Static and dynamic shared memory of one block, together.
  std::uint64_t max_shared_bytes = 0;
  Features features{};
};

/// The GPUs of this machine, if it has a driver, and then `host`. Opens no context.
std::vector<DeviceInfo> devices();

}  // namespace peerlane
