// The two symbols that the library takes from the driver by name; it asks for the rest.
#include "tests/support/sim/machine.hpp"

// NOLINTBEGIN(readability-identifier-naming): the driver's names

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t /*flags*/,
                             CUdriverProcAddressQueryResult* /*symbolStatus*/) {
  *pfn = nullptr;
  if (cudaVersion > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  for (const auto list :
       {sim::context_entry_points, sim::stream_entry_points, sim::memory_entry_points,
        sim::vmm_entry_points, sim::ipc_entry_points, sim::copy_entry_points,
        sim::kernel_entry_points, sim::graph_entry_points, sim::capture_entry_points,
        sim::attribute_entry_points, sim::tensor_map_entry_points}) {
    // Any other version might have other arguments.
    for (const sim::EntryPoint& entry : list()) {
      if (entry.name == std::string_view(symbol) && entry.version == cudaVersion)
        *pfn = entry.address;
    }
  }
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
