// Allocations of each kind, and who may reach them.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "base/shared_memory.hpp"
#include "tests/support/sim/machine.hpp"

namespace sim {
namespace {

using peerlane::Address;
using peerlane::Extent;
using peerlane::pointer_to;
using Kind = Allocation::Kind;

/// `file` may be none.
Extent map_bytes(std::size_t bytes, const peerlane::Descriptor& file) {
  void* const memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
           (file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS) | MAP_NORESERVE, file.get(), 0);
  if (memory == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  std::memset(memory, 0xcd, std::min<std::size_t>(bytes, 256 << 10));  // New memory is not zero.
  return {peerlane::address_of(memory), peerlane::address_of(memory) + bytes};
}

Allocation& add(Call& call, Kind kind, std::size_t bytes) {
  call.unsafe_during_capture();
  CUcontext context = call.context();
  if (bytes == 0) call.violate("an empty allocation");
  if (kind != Kind::pinned) require_room(context->gpu, bytes);
  const auto physical = std::make_shared<Physical>();
  if (kind == Kind::plain && peerlane::attempt([&] {
        peerlane::grow_shared_file(physical->file = peerlane::make_shared_file("simulated-gpu"),
                                   bytes);
      }))
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  const Extent extent = map_bytes(bytes, physical->file);
  return call.m.allocations[extent.begin] = {.kind = kind,
                                             .extent = extent,
                                             .context = kind == Kind::pool ? nullptr : context,
                                             .gpu = context->gpu,
                                             .id = call.m.next_number++,
                                             .physical = physical};
}

void remove(Call& call, Kind kind, Address start) {
  const Allocation* const found = allocation_at(start);
  if (found == nullptr || found->extent.begin != start || found->kind != kind) {
    call.violate("not the start of such an allocation");
  }
  call.synchronise(found->context != nullptr ? found->context : call.context());
  if (kind == Kind::plain) check_not_borrowed(call, *found);
  if (kind != Kind::registered) munmap(pointer_to(start), found->extent.size());
  call.m.allocations.erase(start);
}

void allocate(Call& call, CUdeviceptr* start, std::size_t bytes) {
  *start = add(call, Kind::plain, bytes).extent.begin;
}
void free_plain(Call& call, CUdeviceptr start) { remove(call, Kind::plain, start); }

void allocate_pinned(Call& call, void** start, std::size_t bytes, unsigned flags) {
  call.note_pinning();
  Allocation& allocation = add(call, Kind::pinned, bytes);
  allocation.portable = (flags & CU_MEMHOSTALLOC_PORTABLE) != 0;
  *start = pointer_to(allocation.extent.begin);
}
void free_pinned(Call& call, void* start) {
  remove(call, Kind::pinned, peerlane::address_of(start));
}

void register_host(Call& call, void* start, std::size_t bytes, unsigned flags) {
  call.unsafe_during_capture();
  call.note_pinning();
  const Extent extent{peerlane::address_of(start), peerlane::address_of(start) + bytes};
  if (allocation_at(extent.begin) != nullptr)
    throw Refusal{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED};
  CUcontext context = call.context();
  call.m.allocations[extent.begin] = {.kind = Kind::registered,
                                      .extent = extent,
                                      .context = context,
                                      .gpu = context->gpu,
                                      .portable = (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0};
}
void unregister_host(Call& call, void* start) {
  remove(call, Kind::registered, peerlane::address_of(start));
}

// A pool's handle is its one allocation.
void get_pool_access(Call& /*call*/, CUmemAccess_flags* flags, CUmemoryPool pool,
                     CUmemLocation* location) {
  *flags = reinterpret_cast<const Allocation*>(pool)->access.contains(location->id)
               ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
               : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}
void set_pool_access(Call& /*call*/, CUmemoryPool pool, const CUmemAccessDesc* access,
                     std::size_t count) {
  for (const CUmemAccessDesc& each : std::span(access, count))
    reinterpret_cast<Allocation*>(pool)->access.insert(each.location.id);
}

void allocate_from_pool(Call& call, CUdeviceptr* start, std::size_t bytes, CUstream /*stream*/) {
  Allocation& allocation = add(call, Kind::pool, bytes);
  allocation.access = {allocation.gpu};
  *start = allocation.extent.begin;
}
void free_to_pool(Call& call, CUdeviceptr start, CUstream /*stream*/) {
  remove(call, Kind::pool, start);
}

template <class T>
void put(void* place, T value) {
  std::memcpy(place, &value, sizeof value);  // NOLINT(bugprone-sizeof-expression)
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver's signature
void attributes(Call& call, unsigned count, CUpointer_attribute* names, void** values,
                CUdeviceptr address) {
  const Allocation* const known = allocation_at(address);
  const Allocation found = known != nullptr ? *known : Allocation{};
  const Extent range = found.kind == Kind::vmm
                           ? std::prev(call.m.reservations.upper_bound(address))->second
                           : found.extent;
  const unsigned type = found.is_on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  for (unsigned i = 0; i < count; ++i) {
    switch (names[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: put(values[i], known != nullptr ? type : 0); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: put(values[i], 0U); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: put(values[i], found.gpu); break;
      case CU_POINTER_ATTRIBUTE_CONTEXT: put(values[i], without_green(found.context)); break;
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        put(values[i], found.kind == Kind::pool ? known : nullptr);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: put(values[i], range.begin); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: put(values[i], range.size()); break;
      case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: put(values[i], found.extent.begin); break;
      case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: put(values[i], found.extent.size()); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: put(values[i], found.id); break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        put(values[i], known != nullptr && found.kind == Kind::plain && !found.imported &&
                               call.m.config.exports
                           ? 1U
                           : 0U);
        break;
      case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        put(values[i], found.physical && found.physical->exportable
                           ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                           : CU_MEM_HANDLE_TYPE_NONE);
        break;
      default: call.violate("an attribute that is not simulated");
    }
  }
}

bool may_touch(CUcontext context, const Allocation& allocation) {
  context = without_green(context);
  switch (allocation.kind) {
    case Kind::plain:
      return without_green(allocation.context) == context ||
             (!allocation.imported && context->peers.contains(without_green(allocation.context)));
    case Kind::registered:
    case Kind::pinned: return allocation.context == context || allocation.portable;
    default: return allocation.access.contains(context->gpu);
  }
}

void attribute(Call& call, void* value, CUpointer_attribute name, CUdeviceptr address) {
  if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    call.violate("an attribute that is not simulated");
  if (!reachable(call.context(), {address, address + 1})) throw Refusal{CUDA_ERROR_INVALID_VALUE};
  put(value, address);
}

std::uint64_t used_on(int gpu) {
  std::uint64_t used = 0;
  for (const auto& [start, other] : machine().allocations) {
    if (other.gpu == gpu && !other.is_on_host()) used += other.extent.size();
  }
  return used;
}

}  // namespace

std::uint64_t bytes_in_use(int gpu) {
  const Lock lock(machine().mutex);
  return used_on(gpu);
}

void close_to_peers(const void* address) {
  const Lock lock(machine().mutex);
  machine().allocations.at(peerlane::address_of(address)).imported = true;
}

void require_room(int gpu, std::uint64_t bytes) {
  if (used_on(gpu) + bytes > machine().config.memory_bytes || bytes > machine().config.memory_bytes)
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
}

const Allocation* allocation_at(Address address) {
  const auto& allocations = machine().allocations;
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin() || address >= std::prev(next)->second.extent.end) return nullptr;
  return &std::prev(next)->second;
}

bool reachable(CUcontext context, Extent extent) {
  const Allocation* const found = allocation_at(extent.begin);
  if (found == nullptr || !may_touch(context, *found)) return false;
  return extent.end <= found->extent.end ||
         (found->kind == Kind::vmm && reachable(context, {found->extent.end, extent.end}));
}

bool link_is_broken(CUcontext context, Address address) {
  const Allocation& target = *allocation_at(address);
  const Config& config = machine().config;
  return !target.is_on_host() && (!config.lies_only_about_vmm || target.kind == Kind::vmm) &&
         config.lying.contains({context->gpu, target.gpu});
}

EntryPoints memory_entry_points() {
  return {SIM_EXPORT(cuMemAlloc, 3020, allocate),
          SIM_EXPORT(cuMemFree, 3020, free_plain),
          SIM_EXPORT(cuMemHostAlloc, 2020, allocate_pinned),
          SIM_EXPORT(cuMemFreeHost, 2000, free_pinned),
          SIM_EXPORT(cuMemHostRegister, 6050, register_host),
          SIM_EXPORT(cuMemHostUnregister, 4000, unregister_host),
          SIM_EXPORT(cuMemPoolGetAccess, 11020, get_pool_access),
          SIM_EXPORT(cuMemPoolSetAccess, 11020, set_pool_access),
          SIM_EXPORT(cuMemAllocAsync, 11020, allocate_from_pool),
          SIM_EXPORT(cuMemFreeAsync, 11020, free_to_pool),
          SIM_EXPORT(cuPointerGetAttribute, 4000, attribute),
          SIM_EXPORT(cuPointerGetAttributes, 7000, attributes)};
}

}  // namespace sim
