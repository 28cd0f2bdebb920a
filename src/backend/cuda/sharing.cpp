#include "backend/cuda/sharing.hpp"

#include <boost/container_hash/hash.hpp>

#include "backend/cuda/stuck.hpp"
#include "backend/cuda/vmm.hpp"

namespace peerlane::backend::cuda {
namespace {

/// Empty if they cannot all be shared in that way. The context is current.
Parts parts_of(Extent extent, Sharing sharing) {
  Parts parts;
  for (Address at = extent.begin; at < extent.end; at = parts.back().extent.end) {
    const PointerAttributes found(at);
    const Extent whole = found.part(sharing).extent;
    if (found.type != CU_MEMORYTYPE_DEVICE || whole.end <= at)
      raise(Errc::invalid_argument,
            "the wrapped memory at {:#x} is no longer mapped; map it again first", at);
    if (!found.allows(sharing)) return {};
    parts.push_back(found.part(sharing));
  }
  return parts;
}

class SharedParts final : public ApplicationSegment {
 public:
  SharedParts(CUcontext context, Sharing sharing, Parts parts)
      : context_(context), sharing_(sharing), parts_(std::move(parts)) {}

  [[nodiscard]] Extent extent() const noexcept override {
    return {parts_.front().extent.begin, parts_.back().extent.end};
  }

  [[nodiscard]] std::uint64_t identity() const noexcept override {
    std::size_t all = 0;
    for (const Part& part : parts_) boost::hash_combine(all, part.allocation);
    return all;
  }

  [[nodiscard]] Export open() const override {
    const Scope scope(context_);
    Export memory{{}, {}, 0, extent().size()};
    if (sharing_ == Sharing::ipc_handle) {
      CUipcMemHandle handle{};
      PEERLANE_CU(cuIpcGetMemHandle, &handle, extent().begin);
      memory.ipc_handle.assign(handle.reserved, sizeof handle.reserved);
    } else {
      for (const Part& part : parts_) {
        memory.files.push_back(open_part(part.extent.begin));
        memory.part_bytes.push_back(part.extent.size());
      }
    }
    if (parts_of(extent(), sharing_) != parts_)
      raise(Errc::not_found, "other memory has taken its addresses");
    return memory;
  }

 private:
  static Descriptor open_part(Address start) {
    CUmemGenericAllocationHandle handle = 0;
    PEERLANE_CU(cuMemRetainAllocationHandle, &handle, pointer_to(start));
    Descriptor file;
    const Failure refusal = attempt([&] { file = export_handle(handle); });
    driver().cuMemRelease(handle);
    if (refusal) raise(refusal);
    return file;
  }

  CUcontext context_;
  Sharing sharing_;
  Parts parts_;
};

class IpcMapping final : public Mapping {
 public:
  IpcMapping(CUcontext context, CUipcMemHandle handle) : context_(context) {
    CUdeviceptr start = 0;
    PEERLANE_CU(cuIpcOpenMemHandle, &start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    extent_ = {start, start};
  }
  ~IpcMapping() override {
    run_or_defer(context_, [start = extent_.begin] { driver().cuIpcCloseMemHandle(start); });
  }

  /// The size is a peer's word.
  void set_size(std::uint64_t bytes) {
    const PointerAttributes found(extent_.begin);
    if (bytes > found.range + found.range_size - extent_.begin)
      raise(Errc::unavailable, "it has fewer than the {} bytes that were said", bytes);
    extent_.end = extent_.begin + bytes;
  }

  [[nodiscard]] Extent extent() const noexcept override { return extent_; }

 private:
  CUcontext context_;
  Extent extent_;
};

}  // namespace

std::shared_ptr<ApplicationSegment> share_memory(CUcontext context, Extent extent,
                                                 Sharing sharing) {
  const Scope scope(context);
  return share_parts(context, parts_of(extent, sharing), sharing);
}

std::shared_ptr<ApplicationSegment> share_parts(CUcontext context, Parts parts, Sharing sharing) {
  return parts.empty() || parts.size() > Export::max_parts
             ? nullptr
             : std::make_shared<SharedParts>(context, sharing, std::move(parts));
}

std::unique_ptr<Mapping> open_ipc_handle(CUcontext context, const Export& memory) {
  CUipcMemHandle handle{};
  memory.ipc_handle.copy(handle.reserved, sizeof handle.reserved);
  const Scope scope(context);
  auto mapping = std::make_unique<IpcMapping>(context, handle);
  mapping->set_size(memory.bytes);
  return mapping;
}

}  // namespace peerlane::backend::cuda
