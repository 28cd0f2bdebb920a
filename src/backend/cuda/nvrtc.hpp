// Needs no driver: `driver_version` only says which NVRTC will do.
#pragma once

#include <string>
#include <vector>

#include "backend/code.hpp"

namespace peerlane::backend::cuda {

/// Compiles for `unit.source.target`, or else to machine code for `architecture` (`sm_90`): PTX
/// from a toolkit newer than the driver would not load.
Image compile(const Unit& unit, const std::string& architecture, int driver_version);

// `Context`'s functions of these names, for `compile`.
std::vector<std::string> system_includes(int driver_version);
std::string recipe(const KernelSource& source, const std::string& architecture, int driver_version);

}  // namespace peerlane::backend::cuda
