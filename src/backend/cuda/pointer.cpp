#include "backend/cuda/pointer.hpp"

#include <array>

namespace peerlane::backend::cuda {
namespace {

/// All zero for an address that the driver does not know.
struct Attributes {
  explicit Attributes(Address address) {
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT,
                     CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                     CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
    std::array<void*, names.size()> values{&type,  &managed,    &ordinal, &context,     &pool,
                                           &range, &range_size, &mapping, &mapping_size};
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

}  // namespace

Reach inspect_pointer(CUcontext context, int ordinal, Extent extent) {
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
  if (found.context != nullptr) return Reach::peers;
  if (found.pool == nullptr) check_mappings(ordinal, extent);
  return Reach::own_context;
}

bool is_reachable(CUcontext context, Address address) {
  const Scope scope(context);
  CUdeviceptr seen = 0;
  return driver().cuPointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address) ==
             CUDA_SUCCESS &&
         seen == address;
}

}  // namespace peerlane::backend::cuda
