// The way into the `cuda` back end. It needs no CUDA header, and a build without the Toolkit has it
// too, in a form that says so.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.hpp"

namespace peerlane::backend::cuda {

/// By ordinal. Opens no context. Throws `unavailable`.
std::vector<DeviceInfo> list_gpus();

/// Empty if the process sees no such GPU.
std::string pci_address(const std::string& uuid);

std::shared_ptr<Context> open_gpu(int ordinal, const DeviceInfo& info, bool private_context);

}  // namespace peerlane::backend::cuda
