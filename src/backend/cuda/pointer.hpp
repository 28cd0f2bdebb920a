#pragma once

#include <span>
#include <unordered_map>

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"
#include "base/spin.hpp"

namespace peerlane::backend::cuda {

/// One VMM mapping, or one plain allocation.
struct Part {
  Extent extent;
  std::uint64_t allocation = 0;

  friend bool operator==(const Part&, const Part&) = default;
};
using Parts = std::vector<Part>;

/// What the driver knows of an address: all zero if nothing. A context is current.
struct PointerAttributes {
  explicit PointerAttributes(Address address);

  [[nodiscard]] bool allows(Sharing sharing) const noexcept {
    return sharing == Sharing::descriptors
               ? (handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0
               : has_ipc_handle != 0;
  }
  /// What is shared as a whole in that way.
  [[nodiscard]] Part part(Sharing sharing) const noexcept {
    return {sharing == Sharing::descriptors ? Extent{mapping, mapping + mapping_size}
                                            : Extent{range, range + range_size},
            allocation};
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
  unsigned long long allocation = 0;  ///< A number that is never reused.
  unsigned has_ipc_handle = 0;
  std::uint64_t handle_types = 0;
};

/// A context of the same runtime that may write to another.
struct Peer {
  CUcontext context;
  CUdevice gpu;
};

inline std::uint32_t bit_of(CUdevice gpu) noexcept { return 1U << gpu % 32; }

struct Inspected {
  Inspection found;
  /// Of plain memory, whose reach `ClosedAllocations` may yet deny; else 0.
  std::uint64_t allocation = 0;
  Parts parts{};  ///< Of memory that is shared by descriptors.
};

/// `Context::inspect` for a GPU.
Inspected inspect_pointer(CUcontext context, int ordinal, Extent extent,
                          std::span<const Peer> peers);

/// Which of a context's plain allocations its peers cannot use. One that another process has
/// shared, as PyTorch's workers do, looks like any other, but peer access does not open it.
/// Thread-safe.
class ClosedAllocations {
 public:
  /// It asks each of `peers` once for each allocation. One that is lost has no say.
  bool contains(std::uint64_t allocation, Address address, std::span<const Peer> peers);

 private:
  SpinMutex mutex_;
  std::unordered_map<std::uint64_t, bool> known_;
};

}  // namespace peerlane::backend::cuda
