// Memory of the driver's virtual memory calls. Freeing it waits for no kernel, and unlike that of
// the older IPC handles, it lives until the last process lets go of it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>

#include "backend/cuda/driver.hpp"
#include "backend/segment.hpp"
#include "base/spin.hpp"

namespace peerlane::backend::cuda {

/// A context is current.
Descriptor export_handle(CUmemGenericAllocationHandle memory);

/// One context's, which it must not outlive. Thread-safe, and it outlives what it makes.
class VirtualMemory {
 public:
  explicit VirtualMemory(CUcontext context) : context_(context) {}
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  // These two are open to all of `devices`. They return null if the driver has no such memory, or
  // none of so few bytes, and throw if it refuses.

  /// On the first of `devices`. Only one that is `exportable` can be opened.
  std::shared_ptr<Segment> allocate(std::span<const CUdevice> devices, std::uint64_t bytes,
                                    bool exportable);
  /// Host memory that serves wherever that of `cuMemHostAlloc` does.
  std::shared_ptr<Segment> allocate_pinned(std::span<const CUdevice> devices, std::uint64_t bytes);

  std::unique_ptr<Mapping> map(CUdevice device, const Export& memory);

 private:
  class Mapped;

  std::shared_ptr<Segment> create(const CUmemAllocationProp& properties, std::uint64_t bytes,
                                  std::span<const CUdevice> devices);
  Extent take_addresses(std::uint64_t bytes);
  void keep_addresses(Extent range);

  CUcontext context_;
  std::atomic<bool> lacks_pinned_{false};
  SpinMutex mutex_;
  /// By size, a power of two. They are kept, so that a free is only an unmap and a release.
  std::multimap<std::uint64_t, Address> spare_addresses_;
};

}  // namespace peerlane::backend::cuda
