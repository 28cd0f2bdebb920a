#pragma once

#include <span>
#include <unordered_map>

#include "backend/backend.hpp"
#include "backend/cuda/driver.hpp"
#include "base/spin.hpp"

namespace peerlane::backend::cuda {

struct Inspected {
  Reach reach = Reach::own_context;  ///< By its kind alone.
  std::uint64_t allocation = 0;      ///< A number that is never reused.
};

/// `Context::inspect` for a GPU.
Inspected inspect_pointer(CUcontext context, int ordinal, Extent extent);

/// A context of the same runtime that may write to another.
struct Peer {
  CUcontext context;
  CUdevice gpu;
};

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
