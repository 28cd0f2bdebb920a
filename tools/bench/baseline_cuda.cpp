// The bare driver: contexts stay current, handles are made beforehand, and events are untimed.
#include <array>
#include <cstring>

#include "backend/cuda/fence.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "backend/cuda/stream.hpp"
#include "tools/bench/baseline.hpp"

namespace peerlane::bench {
namespace {

using namespace backend::cuda;

CUcontext context_of(const Buffer& buffer) {
  CUcontext context = nullptr;
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_CONTEXT;
  void* value = &context;
  PEERLANE_CU(cuPointerGetAttributes, 1, &name, &value, address_of(buffer.address()));
  return context;
}

/// Orders a copy after its producer's stream, and its consumer's stream after the copy.
class FencedCopy final : public CopyBaseline {
 public:
  FencedCopy(const Buffer& source, const Buffer& target)
      : source_(address_of(source.address())),
        target_(address_of(target.address())),
        from_(context_of(source)),
        to_(context_of(target)) {}

  [[nodiscard]] const char* name() const override { return "fenced copy"; }

  void copy(std::uint64_t offset, std::uint64_t bytes) override {
    PEERLANE_CU(cuEventRecord, ready_.get(), producer_.get());
    PEERLANE_CU(cuStreamWaitEvent, copier_.get(), ready_.get(), 0);
    if (from_ == to_) {
      PEERLANE_CU(cuMemcpyDtoDAsync, target_ + offset, source_ + offset, bytes, copier_.get());
    } else {
      PEERLANE_CU(cuMemcpyPeerAsync, target_ + offset, to_, source_ + offset, from_, bytes,
                  copier_.get());
    }
    PEERLANE_CU(cuEventRecord, done_.get(), copier_.get());
    std::optional<Scope> consumers;
    if (from_ != to_) consumers.emplace(to_);
    PEERLANE_CU(cuStreamWaitEvent, consumer_.get(), done_.get(), 0);
  }

  // The earliest moment at which the host can know; the consumer's stream would tell later.
  void wait() override { PEERLANE_CU(cuEventSynchronize, done_.get()); }

 private:
  Address source_;
  Address target_;
  CUcontext from_;
  CUcontext to_;
  Scope scope_{from_};
  OwnedStream producer_ = create_stream(from_);
  OwnedStream copier_ = create_stream(from_);
  OwnedStream consumer_ = create_stream(to_);
  OwnedEvent ready_ = EventPool::create(from_);
  OwnedEvent done_ = EventPool::create(from_);
};

/// Uploads from pinned memory; or, to a `host` device, downloads into it.
class PinnedCopy final : public CopyBaseline {
 public:
  PinnedCopy(const Buffer& source, const Buffer& target)
      : source_(source),
        target_(target),
        uploads_(!is_on_host(target)),
        context_(context_of(uploads_ ? target : source)) {
    void* pinned = nullptr;
    PEERLANE_CU(cuMemHostAlloc, &pinned, source.size(), 0);
    pinned_ = {context_, pinned};
  }

  [[nodiscard]] const char* name() const override {
    return uploads_ ? "pinned host-to-device" : "pinned device-to-host";
  }

  void prepare() override {
    if (uploads_)
      std::memcpy(pinned_.get(), source_.device().read(source_).get().data(), source_.size());
  }

  void copy(std::uint64_t offset, std::uint64_t bytes) override {
    char* const host = static_cast<char*>(pinned_.get()) + offset;
    if (uploads_) {
      PEERLANE_CU(cuMemcpyHtoDAsync, address_of(target_.address()) + offset, host, bytes,
                  stream_.get());
    } else {
      PEERLANE_CU(cuMemcpyDtoHAsync, host, address_of(source_.address()) + offset, bytes,
                  stream_.get());
    }
  }

  void wait() override { PEERLANE_CU(cuStreamSynchronize, stream_.get()); }

  void deliver(std::uint64_t offset, std::uint64_t bytes) override {
    if (uploads_) return;
    std::memcpy(static_cast<char*>(target_.address()) + offset,
                static_cast<char*>(pinned_.get()) + offset, bytes);
  }

 private:
  Buffer source_;
  Buffer target_;
  bool uploads_;
  CUcontext context_;
  Scope scope_{context_};
  Owned<void*, &Driver::cuMemFreeHost> pinned_;
  OwnedStream stream_ = create_stream(context_);
};

class BareLaunch final : public LaunchBaseline {
 public:
  BareLaunch(const KernelSource& kernel, const Buffer& counter)
      : counter_(counter.address()), context_(context_of(counter)) {
    const backend::Image image =
        compile({kernel, {kernel.entry}}, counter.device().info().architecture, driver().version);
    CUmodule module = nullptr;
    PEERLANE_CU(cuModuleLoadDataEx, &module, image.code.data(), 0, nullptr, nullptr);
    module_ = {context_, module};
    PEERLANE_CU(cuModuleGetFunction, &function_, module, image.entries[0].symbol.c_str());
  }

  [[nodiscard]] const char* name() const override { return "cuLaunchKernel"; }

  void launch(unsigned value, unsigned times) override {
    std::array<void*, 2> arguments{&counter_, &value};
    for (unsigned i = 0; i < times; ++i) {
      PEERLANE_CU(cuLaunchKernel, function_, 1, 1, 1, 1, 1, 1, 0, stream_.get(), arguments.data(),
                  nullptr);
    }
  }

  void wait() override { PEERLANE_CU(cuStreamSynchronize, stream_.get()); }

 private:
  void* counter_;
  CUcontext context_;
  Scope scope_{context_};
  OwnedModule module_;
  CUfunction function_ = nullptr;
  OwnedStream stream_ = create_stream(context_);
};

class BareMemory final : public MemoryBaseline {
 public:
  explicit BareMemory(const Buffer& target)
      : target_(address_of(target.address())), context_(context_of(target)) {}

  [[nodiscard]] const char* allocator() const override { return "cuMemAlloc, cuMemFree"; }
  [[nodiscard]] const char* writer() const override { return "pageable copy"; }

  void allocate_and_free(std::uint64_t bytes) override {
    CUdeviceptr block = 0;
    PEERLANE_CU(cuMemAlloc, &block, bytes);
    PEERLANE_CU(cuMemFree, block);
  }

  void write(std::span<const std::byte> bytes) override {
    PEERLANE_CU(cuMemcpyHtoDAsync, target_, bytes.data(), bytes.size(), stream_.get());
    PEERLANE_CU(cuStreamSynchronize, stream_.get());
  }

 private:
  Address target_;
  CUcontext context_;
  Scope scope_{context_};
  OwnedStream stream_ = create_stream(context_);
};

}  // namespace

std::unique_ptr<MemoryBaseline> cuda_memory_baseline(const Buffer& target) {
  return std::make_unique<BareMemory>(target);
}

std::unique_ptr<CopyBaseline> cuda_copy_baseline(const Buffer& source, const Buffer& target,
                                                 Route route) {
  if (route == Route::staged) return std::make_unique<PinnedCopy>(source, target);
  return std::make_unique<FencedCopy>(source, target);
}

std::unique_ptr<LaunchBaseline> cuda_launch_baseline(const KernelSource& kernel,
                                                     const Buffer& counter) {
  return std::make_unique<BareLaunch>(kernel, counter);
}

}  // namespace peerlane::bench
