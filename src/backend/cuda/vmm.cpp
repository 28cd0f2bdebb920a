#include "backend/cuda/vmm.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "backend/cuda/stuck.hpp"
#include "backend/host/context.hpp"
#include "base/log.hpp"

namespace peerlane::backend::cuda {
namespace {

constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

bool has_host_vmm(CUdevice device) {
  // HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, which headers and drivers before 13.0 do not know.
  const auto attribute = static_cast<CUdevice_attribute>(145);
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

/// Whether the driver copies it as host memory, and the system can pin its pages, as direct I/O,
/// RDMA and a `host` device's `wrap` need.
bool is_ordinary_host_memory(Address address) {
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* value = &type;
  PEERLANE_CU(cuPointerGetAttributes, 1, &name, &value, address);
  return type == CU_MEMORYTYPE_HOST && host::readable(address);
}

std::vector<CUmemAccessDesc> grants_to(std::span<const CUdevice> devices) {
  std::vector<CUmemAccessDesc> grants;
  for (const CUdevice device : devices)
    grants.push_back(
        {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  return grants;
}

}  // namespace

Descriptor export_handle(CUmemGenericAllocationHandle memory) {
  int number = -1;
  PEERLANE_CU(cuMemExportToShareableHandle, &number, memory, by_descriptor, 0);
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return Descriptor(number);
}

/// Parts of physical memory in a row, at addresses of their own. Both a segment and a mapping are
/// this. The context is current while it is put together.
class VirtualMemory::Mapped final : public Segment {
 public:
  Mapped(VirtualMemory& owner, std::uint64_t bytes)
      : owner_(owner), range_(owner.take_addresses(bytes)), extent_{range_.begin, range_.begin} {}

  ~Mapped() override {
    const auto unmap = [parts = std::move(parts_)] {
      for (const auto& [memory, mapped] : parts) {
        if (!mapped.empty()) driver().cuMemUnmap(mapped.begin, mapped.size());
        driver().cuMemRelease(memory);
      }
    };
    // Stuck work may yet touch it, and may outlast the owner.
    if (defer_if_stuck(owner_.context_, [unmap, range = range_] {
          unmap();
          driver().cuMemAddressFree(range.begin, range.size());
        }))
      return;
    in_scope_if_possible(owner_.context_, unmap);
    owner_.keep_addresses(range_);
  }

  /// Takes `memory` over.
  void append(CUmemGenericAllocationHandle memory, std::uint64_t bytes) {
    Extent& mapped = parts_.emplace_back(memory, Extent{}).second;
    PEERLANE_CU(cuMemMap, extent_.end, bytes, 0, memory, 0);
    mapped = {extent_.end, extent_.end + bytes};
    extent_.end = mapped.end;
  }
  void grant(std::span<const CUmemAccessDesc> grants) const {
    PEERLANE_CU(cuMemSetAccess, extent_.begin, extent_.size(), grants.data(), grants.size());
  }

  [[nodiscard]] Extent extent() const noexcept override { return extent_; }

  [[nodiscard]] Export open() const override {
    const Scope scope(owner_.context_);
    return export_of(export_handle(parts_.front().first), 0, extent_.size());
  }

 private:
  VirtualMemory& owner_;
  Extent range_;   ///< Reserved.
  Extent extent_;  ///< Mapped.
  std::vector<std::pair<CUmemGenericAllocationHandle, Extent>> parts_;
};

VirtualMemory::~VirtualMemory() {
  run_or_defer(context_, [spare = std::move(spare_addresses_)] {
    for (const auto& [bytes, start] : spare) driver().cuMemAddressFree(start, bytes);
  });
}

std::shared_ptr<Segment> VirtualMemory::allocate(std::span<const CUdevice> devices,
                                                 std::uint64_t bytes, bool exportable) {
  const Scope scope(context_);
  const CUdevice home = devices.front();
  if (!has_attribute(home, exportable
                               ? CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
                               : CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
    return {};
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = exportable ? by_descriptor : CU_MEM_HANDLE_TYPE_NONE;
  properties.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = home};
  // Plain memory is, and the application may hand a buffer to a library that relies on it.
  properties.allocFlags.gpuDirectRDMACapable =
      has_attribute(home, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  return create(properties, bytes, devices);
}

std::shared_ptr<Segment> VirtualMemory::allocate_pinned(std::span<const CUdevice> devices,
                                                        std::uint64_t bytes) {
  const Scope scope(context_);
  if (lacks_pinned_ || !std::ranges::all_of(devices, has_host_vmm)) return {};
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {.type = CU_MEM_LOCATION_TYPE_HOST, .id = 0};
  std::shared_ptr<Segment> memory = create(properties, bytes, devices);
  if (!memory || is_ordinary_host_memory(memory->extent().begin)) return memory;
  lacks_pinned_ = true;
  log::info("the driver's VMM host memory is no ordinary memory, so pinned slabs are plain");
  return {};
}

std::shared_ptr<Segment> VirtualMemory::create(const CUmemAllocationProp& properties,
                                               std::uint64_t bytes,
                                               std::span<const CUdevice> devices) {
  std::size_t unit = 0;
  PEERLANE_CU(cuMemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (bytes <= unit / 2) return {};  // Above that, a plain allocation is rounded up as much.

  bytes = round_up(bytes, unit);
  std::vector grants = grants_to(devices);
  if (properties.location.type == CU_MEM_LOCATION_TYPE_HOST)
    grants.push_back({properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  auto segment = std::make_shared<Mapped>(*this, bytes);
  CUmemGenericAllocationHandle handle = 0;
  PEERLANE_CU(cuMemCreate, &handle, bytes, &properties, 0);
  segment->append(handle, bytes);
  segment->grant(grants);
  return segment;
}

std::unique_ptr<Mapping> VirtualMemory::map(CUdevice device, const Export& memory) {
  const Scope scope(context_);
  auto mapping = std::make_unique<Mapped>(*this, memory.bytes);
  for (std::size_t i = 0; i < memory.files.size(); ++i) {
    CUmemGenericAllocationHandle handle = 0;
    PEERLANE_CU(cuMemImportFromShareableHandle, &handle,
                pointer_to(static_cast<Address>(memory.files[i].get())), by_descriptor);
    mapping->append(handle, memory.part_bytes[i]);
  }
  mapping->grant(grants_to({&device, 1}));
  return mapping;
}

Extent VirtualMemory::take_addresses(std::uint64_t bytes) {
  // A size may be a peer's word, and the driver refuses one as large as this.
  bytes = std::bit_ceil(std::min(bytes, std::uint64_t{1} << 62));
  {
    const std::lock_guard lock(mutex_);
    if (const auto spare = spare_addresses_.extract(bytes))
      return {spare.mapped(), spare.mapped() + bytes};
  }
  CUdeviceptr start = 0;
  PEERLANE_CU(cuMemAddressReserve, &start, bytes, 0, 0, 0);
  return {start, start + bytes};
}

void VirtualMemory::keep_addresses(Extent range) {
  const std::lock_guard lock(mutex_);
  spare_addresses_.emplace(range.size(), range.begin);
}

}  // namespace peerlane::backend::cuda
