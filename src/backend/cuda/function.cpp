#include "backend/cuda/function.hpp"

#include <tuple>

namespace peerlane::backend::cuda {

CudaFunction::CudaFunction(const Module& parent, CUcontext context, const DeviceInfo& device,
                           CUfunction function, const std::optional<std::u32string>& kinds)
    : Function(parent), context_(context), device_(device), function_(function) {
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
                          kinds ? (*kinds)[i] : U'o'});
  }
  max_block_threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  max_dynamic_shared_bytes = get(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  if (!device.features.clusters) return;
  if (const std::uint32_t width = get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)) {
    own_cluster = Dim3(width, get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
                       get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH));
  }
  needs_cluster = own_cluster || get(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET) != 0;
}

std::uint32_t CudaFunction::get(CUfunction_attribute attribute) const {
  int value = 0;
  PEERLANE_CU(cuFuncGetAttribute, &value, attribute, function_);
  return static_cast<std::uint32_t>(value);
}

void CudaFunction::take_over() {
  max_dynamic_shared_bytes = device_.max_shared_bytes - get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  PEERLANE_CU(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              static_cast<int>(max_dynamic_shared_bytes));
  if (device_.features.clusters)
    PEERLANE_CU(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                1);
  chains_ = true;
}

std::uint64_t CudaFunction::largest_cluster(Geometry geometry) const {
  const Scope scope(context_);
  const DriverConfig launch({{1, 1, 1}, geometry.block, geometry.shared_bytes}, nullptr);
  int blocks = 0;
  PEERLANE_CU(cuOccupancyMaxPotentialClusterSize, &blocks, function_, &launch.config);
  return static_cast<std::uint64_t>(blocks);
}

std::uint64_t CudaFunction::resident_blocks(Geometry geometry) const {
  const Scope scope(context_);
  const auto [x, y, z] = geometry.cluster;
  int count = 0;
  if (x != 0) {
    const DriverConfig launch({{x, y, z}, geometry.block, geometry.shared_bytes, geometry.cluster},
                              nullptr);
    PEERLANE_CU(cuOccupancyMaxActiveClusters, &count, function_, &launch.config);
    return static_cast<std::uint64_t>(count) * x * y * z;
  }
  PEERLANE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, function_,
              static_cast<int>(geometry.block[0] * geometry.block[1] * geometry.block[2]),
              geometry.shared_bytes);
  return static_cast<std::uint64_t>(count) * device_.multiprocessors;
}

DriverConfig::DriverConfig(const Geometry& geometry, CUstream stream) {
  std::tie(config.gridDimX, config.gridDimY, config.gridDimZ) = std::tuple_cat(geometry.grid);
  std::tie(config.blockDimX, config.blockDimY, config.blockDimZ) = std::tuple_cat(geometry.block);
  config.sharedMemBytes = geometry.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes.data();
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].value;
  };
  if (const auto [x, y, z] = geometry.cluster; x != 0)
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {x, y, z};
  if (geometry.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (geometry.programmatic)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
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
