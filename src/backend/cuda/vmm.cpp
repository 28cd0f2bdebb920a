#include "backend/cuda/vmm.hpp"

#include <fcntl.h>

#include <vector>

#include "backend/cuda/owned.hpp"

namespace peerlane::backend::cuda {
namespace {

using OwnedMemory = Owned<CUmemGenericAllocationHandle, &Driver::cuMemRelease>;

constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Physical memory at addresses of its own. Both a segment and a mapping are this.
class Mapped final : public Segment {
 public:
  Mapped(CUcontext context, OwnedMemory memory) : context_(context), memory_(std::move(memory)) {}

  ~Mapped() override {
    in_scope_if_possible(context_, [&] {
      if (is_mapped_) driver().cuMemUnmap(extent_.begin, extent_.size());
      if (!extent_.empty()) driver().cuMemAddressFree(extent_.begin, extent_.size());
    });
  }

  /// The context is current.
  void map(std::uint64_t bytes, std::span<const CUdevice> devices, CUmemAccess_flags access) {
    CUdeviceptr start = 0;
    PEERLANE_CU(cuMemAddressReserve, &start, bytes, 0, 0, 0);
    extent_ = {start, start + bytes};
    PEERLANE_CU(cuMemMap, start, bytes, 0, memory_.get(), 0);
    is_mapped_ = true;
    std::vector<CUmemAccessDesc> grants;
    for (const CUdevice device : devices)
      grants.push_back({{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, access});
    PEERLANE_CU(cuMemSetAccess, start, bytes, grants.data(), grants.size());
  }

  [[nodiscard]] Extent extent() const noexcept override { return extent_; }

  [[nodiscard]] Export open() const override {
    const Scope scope(context_);
    int number = -1;
    PEERLANE_CU(cuMemExportToShareableHandle, &number, memory_.get(), by_descriptor, 0);
    fcntl(number, F_SETFD, FD_CLOEXEC);
    return {Descriptor(number), 0, extent_.size()};
  }

 private:
  CUcontext context_;
  OwnedMemory memory_;
  Extent extent_;
  bool is_mapped_ = false;
};

bool has_attribute(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  PEERLANE_CU(cuDeviceGetAttribute, &value, attribute, device);
  return value != 0;
}

}  // namespace

std::shared_ptr<Segment> make_segment(CUcontext context, std::span<const CUdevice> devices,
                                      std::uint64_t bytes) {
  const Scope scope(context);
  const CUdevice home = devices.front();
  if (!has_attribute(home, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
    return {};
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = by_descriptor;
  properties.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = home};
  // Plain memory is, and the application may hand a buffer to a library that relies on it.
  properties.allocFlags.gpuDirectRDMACapable =
      has_attribute(home, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  std::size_t unit = 0;
  PEERLANE_CU(cuMemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (bytes <= unit / 2) return {};  // Above that, a plain allocation is rounded up as much.

  bytes = round_up(bytes, unit);
  CUmemGenericAllocationHandle handle = 0;
  PEERLANE_CU(cuMemCreate, &handle, bytes, &properties, 0);
  auto segment = std::make_shared<Mapped>(context, OwnedMemory(context, handle));
  segment->map(bytes, devices, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return segment;
}

std::unique_ptr<Mapping> map_segment(CUcontext context, CUdevice device, const Export& memory) {
  const Scope scope(context);
  CUmemGenericAllocationHandle handle = 0;
  PEERLANE_CU(cuMemImportFromShareableHandle, &handle,
              pointer_to(static_cast<Address>(memory.file.get())), by_descriptor);
  auto mapping = std::make_unique<Mapped>(context, OwnedMemory(context, handle));
  mapping->map(memory.bytes, {&device, 1}, CU_MEM_ACCESS_FLAGS_PROT_READ);
  return mapping;
}

}  // namespace peerlane::backend::cuda
