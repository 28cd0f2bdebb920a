// The bare driver: contexts stay current, handles are made beforehand, and events are untimed.
#include <array>
#include <cstring>

#include "api/handles.hpp"
#include "backend/cuda/context.hpp"
#include "runtime/local_memory.hpp"
#include "tools/bench/baseline_driver.hpp"

namespace peerlane::bench {

CUcontext context_of(const Buffer& buffer) {
  const auto& context = *runtime::memory_of(detail::Handles::view(buffer)).state.context;
  return dynamic_cast<const backend::cuda::CudaContext&>(context).handle();
}

namespace {

using namespace backend::cuda;

class FencedCopy final : public CopyBaseline {
 public:
  FencedCopy(const Buffer& source, const Buffer& target) : fences_(source, target) {}

  [[nodiscard]] const char* name() const override { return "fenced copy"; }
  void within(const std::function<void()>& calls) override {
    const Scope scope(fences_.from);
    calls();
  }

  void copy(std::uint64_t offset, std::uint64_t bytes) override {
    const Fences& f = fences_;
    fences_.around([&](CUstream stream) {
      if (f.from == f.to) {
        PEERLANE_CU(cuMemcpyDtoDAsync, f.target + offset, f.source + offset, bytes, stream);
      } else {
        PEERLANE_CU(cuMemcpyPeerAsync, f.target + offset, f.to, f.source + offset, f.from, bytes,
                    stream);
      }
    });
  }

  void wait() override { fences_.wait(); }

 private:
  Fences fences_;
  Scope scope_{fences_.from};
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

  void within(const std::function<void()>& calls) override {
    const Scope scope(context_);
    calls();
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
      : counter_(counter.address()), context_(context_of(counter)), kernel_(kernel, counter) {}

  [[nodiscard]] const char* name() const override { return "cuLaunchKernel"; }

  void launch(unsigned value, unsigned times) override {
    std::array<void*, 2> arguments{&counter_, &value};
    for (unsigned i = 0; i < times; ++i) {
      PEERLANE_CU(cuLaunchKernel, kernel_.function, 1, 1, 1, 1, 1, 1, 0, stream_.get(),
                  arguments.data(), nullptr);
    }
  }

  void wait() override { PEERLANE_CU(cuStreamSynchronize, stream_.get()); }

 private:
  void* counter_;
  CUcontext context_;
  Scope scope_{context_};
  BareKernel kernel_;
  OwnedStream stream_ = create_stream(context_);
};

/// Kernels in a row, which the driver launches faster than copy nodes or branches.
class BareGraph {
 public:
  BareGraph(const StepBuffers& buffers, unsigned steps)
      : context_(context_of(buffers.x)),
        accumulate_({.source = StepBuffers::source, .entry = "accumulate"}, buffers.x),
        copy_({.source = StepBuffers::source, .entry = "copy"}, buffers.x) {
    CUgraph graph = nullptr;
    PEERLANE_CU(cuGraphCreate, &graph, 0);
    graph_ = {context_, graph};
    constexpr unsigned blocks = StepBuffers::words / StepBuffers::block;
    for (unsigned step = 0; step < steps; ++step) {
      append(accumulate_, blocks, buffers.x, buffers.seed);
      append(copy_, 1, buffers.y, buffers.x);
      append(accumulate_, blocks, buffers.sum, buffers.y);
    }
    CUgraphExec executable = nullptr;
    PEERLANE_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
    executable_ = {context_, executable};
  }

  void start() const { PEERLANE_CU(cuGraphLaunch, executable_.get(), stream_.get()); }
  void wait() const { PEERLANE_CU(cuStreamSynchronize, stream_.get()); }

 private:
  void append(const BareKernel& kernel, unsigned blocks, const Buffer& to, const Buffer& from) {
    std::array pointers{to.address(), from.address()};
    std::array<void*, 2> arguments{pointers.data(), &pointers[1]};
    CUDA_KERNEL_NODE_PARAMS node{};
    node.func = kernel.function;
    node.gridDimX = blocks;
    node.blockDimX = StepBuffers::block;
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
    node.kernelParams = arguments.data();
    CUgraphNode before = last_;
    PEERLANE_CU(cuGraphAddKernelNode, &last_, graph_.get(), before != nullptr ? &before : nullptr,
                before != nullptr ? 1 : 0, &node);
  }

  CUcontext context_;
  Scope scope_{context_};
  BareKernel accumulate_;
  BareKernel copy_;
  OwnedStream stream_ = create_stream(context_);
  CUgraphNode last_ = nullptr;
  Owned<CUgraph, &Driver::cuGraphDestroy> graph_;
  Owned<CUgraphExec, &Driver::cuGraphExecDestroy> executable_;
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

StepsBaseline cuda_steps_baseline(const StepBuffers& buffers, unsigned steps) {
  const auto graph = std::make_shared<BareGraph>(buffers, steps);
  return {"a hand-built CUDA graph", [graph] { graph->start(); }, [graph] { graph->wait(); }};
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
