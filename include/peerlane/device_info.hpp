#pragma once

#include <peerlane/launch.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace peerlane {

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
};

/// The GPUs of this machine, if it has a driver, and then `host`. Opens no context.
std::vector<DeviceInfo> devices();

}  // namespace peerlane
