#include "backend/cuda/gpus.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "backend/cuda/context.hpp"
#include "backend/cuda/driver.hpp"

namespace peerlane::backend::cuda {
namespace {

std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  PEERLANE_CU(cuDeviceGetUuid, &uuid, device);
  std::string text = "GPU";
  for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

std::vector<MatrixProduct> matrix_products(std::uint32_t capability) {
  std::vector<MatrixProduct> products;
  const auto add = [&](DataType input, DataType accumulator) {
    for (const std::uint32_t m : {16U, 32U, 8U})
      products.push_back({input, accumulator, m, 256 / m, 16});
  };
  if (capability >= 70) {
    add(DataType::f16, DataType::f16);
    add(DataType::f16, DataType::f32);
  }
  if (capability >= 80) add(DataType::bf16, DataType::f32);
  return products;
}

DeviceInfo describe(int ordinal) {
  CUdevice device = 0;
  PEERLANE_CU(cuDeviceGet, &device, ordinal);
  const auto get = [&](CUdevice_attribute attribute) {
    int value = 0;
    PEERLANE_CU(cuDeviceGetAttribute, &value, attribute, device);
    return static_cast<std::uint32_t>(value);
  };
  std::array<char, 256> model{};
  PEERLANE_CU(cuDeviceGetName, model.data(), static_cast<int>(model.size() - 1), device);
  std::size_t memory = 0;
  PEERLANE_CU(cuDeviceTotalMem, &memory, device);

  DeviceInfo info;
  info.name = fmt::format("cuda:{}", ordinal);
  info.model = model.data();
  info.uuid = uuid_of(device);
  const std::uint32_t capability = 10 * get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                   get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.architecture = fmt::format("sm_{}", capability);
  info.memory_bytes = memory;
  info.multiprocessors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.max_grid = {get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X), get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                   get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)};
  info.max_block = {get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
                    get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                    get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)};
  info.max_block_threads = get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  info.max_shared_bytes = get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  // The driver has attributes for some features; the rest follow from the compute capability.
  const bool tensor_maps = get(CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED) != 0;
  info.features = {
      .warp_size = get(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .warp_match = capability >= 70,
      .warp_reduce = capability >= 80,
      .cooperative_launch = get(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH) != 0,
      .clusters = get(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0,
      .programmatic_launch = capability >= 90,
      .tensor_maps = tensor_maps,
      .wide_tensor_maps = tensor_maps && capability >= 100 && driver().version >= 12080,
      .wmma = matrix_products(capability)};
  return info;
}

}  // namespace

std::vector<DeviceInfo> list_gpus() {
  int count = 0;
  PEERLANE_CU(cuDeviceGetCount, &count);
  std::vector<DeviceInfo> gpus;
  gpus.reserve(static_cast<std::size_t>(count));
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(describe(ordinal));
  return gpus;
}

std::string pci_address(const std::string& uuid) {
  int count = 0;
  PEERLANE_CU(cuDeviceGetCount, &count);
  std::array<char, 32> address{};
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    PEERLANE_CU(cuDeviceGet, &device, ordinal);
    if (uuid_of(device) != uuid) continue;
    PEERLANE_CU(cuDeviceGetPCIBusId, address.data(), static_cast<int>(address.size() - 1), device);
  }
  std::ranges::transform(address, address.begin(),
                         [](char letter) { return static_cast<char>(std::tolower(letter)); });
  return address.data();
}

std::shared_ptr<Context> open_gpu(int ordinal, const DeviceInfo& info, bool private_context) {
  return std::make_shared<CudaContext>(ordinal, info, private_context);
}

}  // namespace peerlane::backend::cuda
