#include "backend/host/context.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "backend/host/compiler.hpp"
#include "backend/host/grid_runner.hpp"
#include "backend/host/module.hpp"
#include "backend/host/shared_arena.hpp"
#include "backend/host/stream.hpp"

namespace peerlane::backend::host {

/// The threads that run blocks. They end with the last stream, though a context may live on.
class Processors {
 public:
  std::shared_ptr<GridRunner> runner() {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<GridRunner> runner = runner_.lock();
    if (!runner) runner_ = runner = std::make_shared<GridRunner>("pl-host-blocks");
    return runner;
  }

 private:
  std::mutex mutex_;
  std::weak_ptr<GridRunner> runner_;
};

bool readable(Address address) {
  std::byte byte{};
  const iovec local{&byte, 1};
  const iovec remote{pointer_to(address), 1};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1 || errno != EFAULT;
}

namespace {

class HostContext final : public Context {
 public:
  explicit HostContext(std::shared_ptr<Processors> processors)
      : processors_(std::move(processors)) {}

  [[nodiscard]] const DeviceInfo& info() const noexcept override { return info_; }
  void adopt_thread() noexcept override {}

  std::unique_ptr<Stream> make_stream(std::function<void()> on_fence) override {
    return host::make_stream(processors_->runner(), health_, std::move(on_fence));
  }

  Address allocate(Space /*space*/, std::uint64_t bytes) override {
    void* const memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? 0 : address_of(memory);
  }

  void free(Space /*space*/, Extent extent) noexcept override {
    munmap(pointer_to(extent.begin), extent.size());
  }

  Inspection inspect(Extent extent) override {
    if (!readable(extent.begin) || !readable(extent.end - 1)) {
      raise(Errc::invalid_argument,
            "the {} bytes at {:#x} are not all host memory; wrap GPU memory on its own device",
            extent.size(), extent.begin);
    }
    return {};
  }

  std::shared_ptr<Segment> make_segment(std::uint64_t bytes) override {
    return arena_.make_segment(bytes);
  }
  std::unique_ptr<Mapping> map(const Export& memory) override { return map_segment(memory); }

  const char* enable_peer(Context& /*peer*/) override { return nullptr; }

  std::string recipe(const KernelSource& source) override { return host::recipe(source); }
  Image compile(const Unit& unit) override { return host::compile(unit); }
  std::unique_ptr<Module> load(const Image& image) override {
    return std::make_unique<HostModule>(image);
  }
  std::unique_ptr<Module> adopt(NativeKernel /*native*/) override {
    raise(Errc::invalid_argument,
          "a host device cannot run a GPU's kernel; compile the source for it");
  }

  // The caller's only stream here is stream 0, the calling thread itself. Making that thread wait
  // orders any stream after a fence, but nothing here can wait for a CUDA stream.
  void check(peerlane::Stream /*stream*/) override {}
  FencePtr record(peerlane::Stream stream) override {
    if (stream.handle() == nullptr) return {};
    raise(Errc::invalid_argument,
          "a host device cannot follow a CUDA stream; synchronise that stream, and pass stream 0 "
          "or none");
  }
  void order(peerlane::Stream /*stream*/, const Fence& fence) override { wait_for(fence); }

  Failure fault() override { return health_.fault(); }

 private:
  DeviceInfo info_ = describe();
  std::shared_ptr<Processors> processors_;
  Health health_;
  SharedArena arena_;
};

}  // namespace

DeviceInfo describe() {
  // The launch limits are a Hopper GPU's, so that what runs here also runs there.
  return {
      .name = "host",
      .model = "CPU",
      .architecture = "host",
      .memory_bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
      .multiprocessors = GridRunner::width(),
      .max_grid = {0x7fffffff, 65535, 65535},
      .max_block = {1024, 1024, 64},
      .max_block_threads = abi::max_block_threads,
      .max_shared_bytes = abi::max_shared_bytes,
      .features = {.warp_match = true, .warp_reduce = true}};
}

std::shared_ptr<Context> open(std::shared_ptr<Processors>& processors) {
  if (!processors) processors = std::make_shared<Processors>();
  return std::make_shared<HostContext>(processors);
}

}  // namespace peerlane::backend::host
