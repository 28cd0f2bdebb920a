// Where NVRTC and its headers may be: in a toolkit, a conda environment, or NVIDIA's Python wheels.
#pragma once

#include <string>
#include <vector>

namespace peerlane::backend::cuda {

/// What to try to open, best first. Machine code loads on any driver of its own major version or
/// later, so those versions come first.
std::vector<std::string> nvrtc_candidates(int driver_version);

/// The directories of the Toolkit's headers and of CCCL, as far as they are found. Those that came
/// with the NVRTC at `library` are preferred.
std::vector<std::string> header_directories(const std::string& library);

}  // namespace peerlane::backend::cuda
