#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace peerlane::backend {

/// A context for each name; mentions of one primary context get the same one. All names are checked
/// before any device is touched.
std::vector<std::shared_ptr<Context>> open(std::span<const std::string> names);

/// The GPUs, if there is a driver, and then `host`.
std::vector<DeviceInfo> list();

/// Of the GPU with that UUID, as `Topology` takes it. Empty for `host`, for a GPU that the process
/// cannot see, and if the driver does not say.
std::string pci_address(const std::string& uuid);

}  // namespace peerlane::backend
