#include "backend/cuda/function.hpp"

#include <tuple>

namespace peerlane::backend::cuda {

CudaFunction::CudaFunction(const Module& parent, CUfunction function,
                           const std::optional<std::string>& kinds)
    : Function(parent), function_(function) {
  PEERLANE_CU(cuFuncLoad, function_);
  // The driver has no call for the count: without kinds, the first index that it refuses is the
  // end.
  for (std::size_t i = 0; !kinds || i < kinds->size(); ++i) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult result = driver().cuFuncGetParamInfo(function_, i, &offset, &size);
    if (!kinds && result == CUDA_ERROR_INVALID_VALUE) break;
    check(result, "cuFuncGetParamInfo");
    parameters.push_back({static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(size),
                          kinds ? static_cast<detail::Kind>((*kinds)[i]) : detail::Kind::other});
  }
  max_block_threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  max_dynamic_shared_bytes = get(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
}

std::uint32_t CudaFunction::get(CUfunction_attribute attribute) const {
  int value = 0;
  PEERLANE_CU(cuFuncGetAttribute, &value, attribute, function_);
  return static_cast<std::uint32_t>(value);
}

void CudaFunction::take_over(const DeviceInfo& device) {
  max_dynamic_shared_bytes = device.max_shared_bytes - get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  PEERLANE_CU(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              static_cast<int>(max_dynamic_shared_bytes));
  // A cluster's shape is an attribute of the node, which a rewrite leaves as it was.
  chains_ = get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) == 0;
}

DriverLaunch::DriverLaunch(const Launch& launch)
    : size(launch.arguments.size()),
      packed{CU_LAUNCH_PARAM_BUFFER_POINTER, const_cast<std::byte*>(launch.arguments.data()),
             CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END} {
  node.func = static_cast<const CudaFunction*>(launch.function)->handle();
  std::tie(node.gridDimX, node.gridDimY, node.gridDimZ) = std::tuple_cat(launch.geometry.grid);
  std::tie(node.blockDimX, node.blockDimY, node.blockDimZ) = std::tuple_cat(launch.geometry.block);
  node.sharedMemBytes = launch.geometry.shared_bytes;
  node.extra = size == 0 ? nullptr : packed.data();
}

}  // namespace peerlane::backend::cuda
