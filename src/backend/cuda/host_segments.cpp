#include "backend/cuda/host_segments.hpp"

#include "backend/cuda/stuck.hpp"

namespace peerlane::backend::cuda {
namespace {

class PinnedMapping final : public Mapping {
 public:
  // The driver pins only what it may write.
  PinnedMapping(CudaContext& context, const Export& memory)
      : context_(context.handle()),
        memory_(host::map_segment(memory, SharedMemory::Access::write)),
        pin_(context.pin(memory_->extent())) {}
  // No other memory may get its addresses while the driver takes them for pinned.
  ~PinnedMapping() override {
    pin_.reset();
    defer_if_stuck(context_, [kept = memory_] {});
  }

  [[nodiscard]] Extent extent() const noexcept override { return memory_->extent(); }

 private:
  CUcontext context_;
  std::shared_ptr<Mapping> memory_;
  std::shared_ptr<void> pin_;
};

class PinnedSegment final : public Segment {
 public:
  PinnedSegment(CudaContext& context, std::shared_ptr<Segment> memory)
      : memory_(std::move(memory)), pinned_(context, memory_->open()) {}

  [[nodiscard]] Extent extent() const noexcept override { return pinned_.extent(); }
  [[nodiscard]] Export open() const override { return memory_->open(); }

 private:
  std::shared_ptr<Segment> memory_;
  PinnedMapping pinned_;
};

}  // namespace

std::unique_ptr<Mapping> map_and_pin(CudaContext& context, const Export& memory) {
  return std::make_unique<PinnedMapping>(context, memory);
}

std::shared_ptr<Segment> pin_segment(CudaContext& context, std::shared_ptr<Segment> memory) {
  return memory ? std::make_shared<PinnedSegment>(context, std::move(memory)) : nullptr;
}

}  // namespace peerlane::backend::cuda
