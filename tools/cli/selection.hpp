#pragma once

#include <string>
#include <vector>

namespace peerlane::cli {

/// The devices to use, and why those.
struct Selection {
  std::vector<std::string> names;
  std::string reason;
};

/// `named`, if any; else all GPUs, the one GPU twice, or two `host` devices.
Selection select_devices(const std::vector<std::string>& named);

}  // namespace peerlane::cli
