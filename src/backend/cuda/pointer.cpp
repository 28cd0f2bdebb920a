#include "backend/cuda/pointer.hpp"

#include <array>
#include <mutex>

namespace peerlane::backend::cuda {
namespace {

constexpr unsigned long long read_write = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

CUmemLocation location_of(int gpu) { return {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu}; }

bool is_granted(int gpu, Address in_vmm) {
  const CUmemLocation location = location_of(gpu);
  unsigned long long access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  PEERLANE_CU(cuMemGetAccess, &access, &location, in_vmm);
  return access == read_write;
}

/// A VMM range is only reserved: each mapping in it has its own device and access.
Inspected inspect_mappings(PointerAttributes found, int ordinal, Extent extent,
                           std::span<const Peer> peers) {
  Reach reach;
  Parts parts;
  bool is_exportable = true;
  for (Address at = extent.begin; at < extent.end;) {
    if (at != extent.begin) found = PointerAttributes(at);
    if (found.type != CU_MEMORYTYPE_DEVICE || found.ordinal != ordinal ||
        !is_granted(ordinal, at) || found.mapping + found.mapping_size <= at) {
      raise(Errc::invalid_argument,
            "byte {} of the {} at {:#x} is not mapped for this GPU to read and write; map it, and "
            "call cuMemSetAccess",
            at - extent.begin, extent.size(), extent.begin);
    }
    for (const Peer& peer : peers)
      reach.closed_to |= is_granted(peer.gpu, at) ? 0 : bit_of(peer.gpu);
    is_exportable &= found.allows(Sharing::descriptors);
    at = parts.emplace_back(found.part(Sharing::descriptors)).extent.end;
  }
  return is_exportable ? Inspected{{reach, Sharing::descriptors}, 0, std::move(parts)}
                       : Inspected{{reach}};
}

Reach reach_of(CUmemoryPool pool, std::span<const Peer> peers) {
  Reach reach;
  for (const Peer& peer : peers) {
    CUmemLocation location = location_of(peer.gpu);
    CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    PEERLANE_CU(cuMemPoolGetAccess, &access, pool, &location);
    if (access != read_write) reach.closed_to |= bit_of(peer.gpu);
  }
  return reach;
}

/// Whether the current context's kernels can use the address.
bool is_reachable(Address address) {
  CUdeviceptr seen = 0;
  const CUresult result =
      driver().cuPointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address);
  if (result != CUDA_ERROR_INVALID_VALUE) check(result, "cuPointerGetAttribute");
  return seen == address;
}

}  // namespace

PointerAttributes::PointerAttributes(Address address) {
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_CONTEXT,
                   CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                   CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                   CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
                   CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                   CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES};
  std::array<void*, names.size()> values{
      &type,       &managed, &ordinal,      &context,    &pool,           &range,
      &range_size, &mapping, &mapping_size, &allocation, &has_ipc_handle, &handle_types};
  PEERLANE_CU(cuPointerGetAttributes, names.size(), names.data(), values.data(), address);
}

Inspected inspect_pointer(CUcontext context, int ordinal, Extent extent,
                          std::span<const Peer> peers) {
  const Scope scope(context);
  const PointerAttributes found(extent.begin);
  if (found.type != CU_MEMORYTYPE_DEVICE || found.managed != 0) {
    raise(Errc::invalid_argument,
          "{:#x} is {} memory; pass GPU memory, or wrap host memory on a `host` device",
          extent.begin, found.managed != 0 ? "managed" : "not GPU");
  }
  if (found.ordinal != ordinal) {
    raise(Errc::invalid_argument, "{:#x} is memory of cuda:{}; wrap it on that device",
          extent.begin, found.ordinal);
  }
  // What was allocated under a green context reports the primary one.
  if (found.context != nullptr && found.context != context) {
    raise(Errc::invalid_argument,
          "{:#x} is memory of another context on this GPU; the CUDA runtime's memory belongs to "
          "cuda:{}, without /private",
          extent.begin, ordinal);
  }
  if (const Address end = found.range + found.range_size; extent.end > end) {
    raise(Errc::invalid_argument,
          "{} bytes were named at {:#x}, but its allocation ends after {}; pass a smaller size",
          extent.size(), extent.begin, end - extent.begin);
  }
  if (found.context != nullptr)
    return {{{}, found.has_ipc_handle != 0 ? Sharing::ipc_handle : Sharing::none},
            found.allocation};
  // Pool and VMM memory belongs to no context, and is open only to the GPUs that it names.
  if (found.pool != nullptr) return {{reach_of(found.pool, peers)}};
  return inspect_mappings(found, ordinal, extent, peers);
}

bool ClosedAllocations::contains(std::uint64_t allocation, Address address,
                                 std::span<const Peer> peers) {
  constexpr std::size_t max_known = 4096;
  if (peers.empty()) return false;
  std::unique_lock lock(mutex_);
  if (const auto found = known_.find(allocation); found != known_.end()) return found->second;
  lock.unlock();
  bool is_closed = false;
  for (const Peer& peer : peers) {
    const Failure failure = attempt([&] {
      const Scope scope(peer.context);
      is_closed |= !is_reachable(address);
    });
    if (failure && failure->code() != Errc::device_lost) raise(failure);
  }
  lock.lock();
  if (known_.size() == max_known) known_.clear();
  return known_[allocation] = is_closed;
}

}  // namespace peerlane::backend::cuda
