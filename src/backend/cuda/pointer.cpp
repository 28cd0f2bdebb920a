#include "backend/cuda/pointer.hpp"

#include <array>
#include <mutex>

namespace peerlane::backend::cuda {
namespace {

/// All zero for an address that the driver does not know.
struct Attributes {
  explicit Attributes(Address address) {
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT,
                     CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                     CU_POINTER_ATTRIBUTE_MAPPING_SIZE,   CU_POINTER_ATTRIBUTE_BUFFER_ID};
    std::array<void*, names.size()> values{&type,         &managed,   &ordinal,    &context,
                                           &pool,         &range,     &range_size, &mapping,
                                           &mapping_size, &allocation};
    PEERLANE_CU(cuPointerGetAttributes, names.size(), names.data(), values.data(), address);
  }

  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  CUcontext context = nullptr;
  CUmemoryPool pool = nullptr;
  CUdeviceptr range = 0;
  std::size_t range_size = 0;
  CUdeviceptr mapping = 0;
  std::size_t mapping_size = 0;
  unsigned long long allocation = 0;
};

/// A VMM range is only reserved: each mapping in it has its own device and access.
void check_mappings(int ordinal, Extent extent) {
  const CUmemLocation here{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
  for (Address at = extent.begin; at < extent.end;) {
    const Attributes found(at);
    unsigned long long access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (found.type == CU_MEMORYTYPE_DEVICE && found.ordinal == ordinal) {
      PEERLANE_CU(cuMemGetAccess, &access, &here, at);
    }
    if (access != CU_MEM_ACCESS_FLAGS_PROT_READWRITE || found.mapping + found.mapping_size <= at) {
      raise(Errc::invalid_argument,
            "byte {} of the {} at {:#x} is not mapped for this GPU to read and write; map it, and "
            "call cuMemSetAccess",
            at - extent.begin, extent.size(), extent.begin);
    }
    at = found.mapping + found.mapping_size;
  }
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

Inspected inspect_pointer(CUcontext context, int ordinal, Extent extent) {
  const Scope scope(context);
  const Attributes found(extent.begin);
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
  // Pool and VMM memory belongs to no context, and peer access between contexts does not expose it.
  if (found.context != nullptr) return {Reach::peers, found.allocation};
  if (found.pool == nullptr) check_mappings(ordinal, extent);
  return {};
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
