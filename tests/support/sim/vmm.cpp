// Virtual memory. Physical memory is a file, so it crosses to other processes as the real one does.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "base/shared_memory.hpp"
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

constexpr std::size_t granularity = 2 << 20;
constexpr int unmapped = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void require_granular(const Call& call, std::size_t bytes) {
  if (bytes == 0 || bytes % granularity != 0) call.violate("a size that is not granular");
}

const Physical& physical(const Call& call, CUmemGenericAllocationHandle handle) {
  if (!call.m.physical.contains(handle)) call.violate("a handle that is not alive");
  return *call.m.physical.at(handle);
}

Allocation& whole_mapping(Call& call, CUdeviceptr start, std::size_t bytes) {
  const auto found = call.m.allocations.find(start);
  if (found == call.m.allocations.end() || found->second.kind != Allocation::Kind::vmm ||
      found->second.extent.size() != bytes)
    call.violate("not one whole mapping");
  return found->second;
}

int gpu_of(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_HOST ? host : location.id;
}

void get_granularity(Call& /*call*/, std::size_t* unit, const CUmemAllocationProp* /*properties*/,
                     CUmemAllocationGranularity_flags /*which*/) {
  *unit = granularity;
}

// The byte behind the memory says which GPU of the machine has it.
void create_handle(Call& call, CUmemGenericAllocationHandle* handle, std::size_t bytes,
                   const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  call.unsafe_during_capture();
  require_granular(call, bytes);
  const int gpu = gpu_of(properties->location);
  if (!(gpu == host ? call.m.config.host_vmm : call.m.config.vmm))
    call.violate("memory that the device does not offer");
  gpu == host ? call.note_pinning() : require_room(gpu, bytes);
  peerlane::Descriptor file = peerlane::make_shared_file("simulated-gpu");
  const std::string fresh(256 << 10, '\xcd');
  const auto card = static_cast<char>(gpu == host ? host : card_of(gpu));
  if (write(file.get(), fresh.data(), fresh.size()) < 0 ||
      pwrite(file.get(), &card, 1, static_cast<off_t>(bytes)) != 1)
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  call.m.physical[*handle = call.m.next_number++] = std::make_shared<Physical>(
      Physical{std::move(file), bytes, gpu,
               properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
}

void release_handle(Call& call, CUmemGenericAllocationHandle handle) {
  physical(call, handle);
  call.m.physical.erase(handle);
}

void retain_handle(Call& call, CUmemGenericAllocationHandle* handle, void* address) {
  const Allocation* const found = allocation_at(peerlane::address_of(address));
  if (found == nullptr || found->kind != Allocation::Kind::vmm)
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  call.m.physical[*handle = call.m.next_number++] = found->physical;
}

void export_handle(Call& call, void* descriptor, CUmemGenericAllocationHandle handle,
                   CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  const Physical& memory = physical(call, handle);
  if (!memory.exportable) call.violate("memory that was not made for export");
  const int copy = dup(memory.file.get());
  if (copy < 0) throw Refusal{CUDA_ERROR_OPERATING_SYSTEM};
  std::memcpy(descriptor, &copy, sizeof copy);
}

void import_handle(Call& call, CUmemGenericAllocationHandle* handle, void* descriptor,
                   CUmemAllocationHandleType /*type*/) {
  peerlane::Descriptor file(
      fcntl(static_cast<int>(peerlane::address_of(descriptor)), F_DUPFD_CLOEXEC, 0));
  struct stat status {};
  char card = 0;
  if (fstat(file.get(), &status) != 0 || status.st_size % off_t{granularity} != 1 ||
      pread(file.get(), &card, 1, status.st_size - 1) != 1)
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  int gpu = 0;
  while (gpu < call.m.config.gpus && card_of(gpu) != card) ++gpu;
  if (gpu == call.m.config.gpus) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
  call.m.physical[*handle = call.m.next_number++] = std::make_shared<Physical>(
      Physical{std::move(file), static_cast<std::uint64_t>(status.st_size - 1), gpu, false, true});
}

void reserve(Call& call, CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  void* const range = mmap(nullptr, bytes, PROT_NONE, unmapped, -1, 0);
  if (range == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  *start = peerlane::address_of(range);
  call.m.reservations[*start] = {*start, *start + bytes};
}

void free_reservation(Call& call, CUdeviceptr start, std::size_t bytes) {
  if (allocation_at(start) != nullptr) call.violate("addresses that are still mapped");
  call.m.reservations.erase(start);
  munmap(peerlane::pointer_to(start), bytes);
}

void map(Call& call, CUdeviceptr start, std::size_t bytes, std::size_t offset,
         CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const Physical& memory = physical(call, handle);
  if (offset != 0) call.violate("an offset");
  if (bytes != memory.bytes) throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
  if (mmap(peerlane::pointer_to(start), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           memory.file.get(), 0) == MAP_FAILED)
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  call.m.allocations[start] = {.kind = Allocation::Kind::vmm,
                               .extent = {start, start + bytes},
                               .gpu = memory.gpu,
                               .imported = memory.imported,
                               .id = call.m.next_number++,
                               .physical = call.m.physical.at(handle)};
}

void unmap(Call& call, CUdeviceptr start, std::size_t bytes) {
  whole_mapping(call, start, bytes);
  // It waits for no kernel and needs no context, and a faulted one may clean up too.
  call.unsafe_during_capture();
  call.m.allocations.erase(start);
  if (mmap(peerlane::pointer_to(start), bytes, PROT_NONE, unmapped | MAP_FIXED, -1, 0) ==
      MAP_FAILED)
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
}

void set_access(Call& call, CUdeviceptr start, std::size_t bytes, const CUmemAccessDesc* access,
                std::size_t count) {
  const Allocation* const first = allocation_at(start);
  const std::size_t own =
      first != nullptr ? std::min<std::size_t>(bytes, first->extent.size()) : bytes;
  if (own < bytes) set_access(call, start + own, bytes - own, access, count);
  Allocation& mapping = whole_mapping(call, start, own);
  for (std::size_t i = 0; i < count; ++i) {
    const int gpu = gpu_of(access[i].location);
    if (gpu == host && mapping.gpu != host) call.violate("host access to memory of a GPU");
    if (call.m.config.without_peer_access.contains({gpu, mapping.gpu}))
      throw Refusal{CUDA_ERROR_INVALID_DEVICE};
    mapping.access.insert(gpu);
  }
}

void get_access(Call& call, unsigned long long* flags, const CUmemLocation* location,
                CUdeviceptr address) {
  const Allocation* const found = allocation_at(address);
  if (found == nullptr || found->kind != Allocation::Kind::vmm) call.violate("not VMM memory");
  *flags = found->access.contains(location->id) ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

}  // namespace

EntryPoints vmm_entry_points() {
  return {SIM_EXPORT(cuMemGetAllocationGranularity, 10020, get_granularity),
          SIM_EXPORT(cuMemCreate, 10020, create_handle),
          SIM_EXPORT(cuMemRelease, 10020, release_handle),
          SIM_EXPORT(cuMemRetainAllocationHandle, 11000, retain_handle),
          SIM_EXPORT(cuMemExportToShareableHandle, 10020, export_handle),
          SIM_EXPORT(cuMemImportFromShareableHandle, 10020, import_handle),
          SIM_EXPORT(cuMemAddressReserve, 10020, reserve),
          SIM_EXPORT(cuMemAddressFree, 10020, free_reservation),
          SIM_EXPORT(cuMemMap, 10020, map),
          SIM_EXPORT(cuMemUnmap, 10020, unmap),
          SIM_EXPORT(cuMemSetAccess, 10020, set_access),
          SIM_EXPORT(cuMemGetAccess, 10020, get_access)};
}

}  // namespace sim
