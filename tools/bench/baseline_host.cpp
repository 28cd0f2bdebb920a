#include <cstdlib>
#include <cstring>

#include "tools/bench/baseline.hpp"

namespace peerlane::bench {
namespace {

class Memcpy final : public CopyBaseline {
 public:
  Memcpy(const Buffer& source, const Buffer& target)
      : source_(static_cast<const char*>(source.address())),
        target_(static_cast<char*>(target.address())) {}

  [[nodiscard]] const char* name() const override { return "memcpy"; }
  void copy(std::uint64_t offset, std::uint64_t bytes) override {
    std::memcpy(target_ + offset, source_ + offset, bytes);
  }
  void wait() override {}

 private:
  const char* source_;
  char* target_;
};

class DirectCall final : public LaunchBaseline {
 public:
  explicit DirectCall(const Buffer& counter)
      : counter_(static_cast<unsigned*>(counter.address())) {}

  [[nodiscard]] const char* name() const override { return "direct call"; }
  void launch(unsigned value, unsigned times) override {
    for (unsigned i = 0; i < times; ++i) add_(counter_, value);
  }
  void wait() override {}

 private:
  unsigned* counter_;
  // Volatile, so that each call is really made.
  void (*volatile add_)(unsigned*, unsigned) = [](unsigned* counter, unsigned value) {
    *counter += value;
  };
};

class Heap final : public MemoryBaseline {
 public:
  explicit Heap(const Buffer& target) : target_(target.address()) {}

  [[nodiscard]] const char* allocator() const override { return "malloc and free"; }
  [[nodiscard]] const char* writer() const override { return "memcpy"; }
  void allocate_and_free(std::uint64_t bytes) override {
    void* volatile block = std::malloc(bytes);
    std::free(block);
  }
  void write(std::span<const std::byte> bytes) override {
    std::memcpy(target_, bytes.data(), bytes.size());
  }

 private:
  void* target_;
};

}  // namespace

std::unique_ptr<MemoryBaseline> memory_baseline(const Buffer& target) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(target)) return cuda_memory_baseline(target);
#endif
  return std::make_unique<Heap>(target);
}

std::unique_ptr<CopyBaseline> copy_baseline(const Buffer& source, const Buffer& target,
                                            [[maybe_unused]] Route route) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(source) || !is_on_host(target)) return cuda_copy_baseline(source, target, route);
#endif
  return std::make_unique<Memcpy>(source, target);
}

std::vector<ViewBaseline> blocks_baselines(const Buffer& source, const Buffer& target,
                                           std::uint64_t block_bytes, const BlockLists& lists) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(source)) return cuda_blocks_baselines(source, target, block_bytes, lists);
#endif
  return {{"memcpy of each", [] {},
           [from = source.in_place(), to = target.in_place(), block_bytes, &lists] {
             for (std::size_t i = 0; i < lists.to.size(); ++i)
               std::memcpy(&to[lists.to[i] * block_bytes], &from[lists.from[i] * block_bytes],
                           block_bytes);
           }}};
}

ViewBaseline rows_baseline(const Buffer& source, const Buffer& target, std::uint64_t width,
                           std::uint64_t count) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(source)) return cuda_rows_baseline(source, target, width, count);
#endif
  return {"memcpy of each", [] {},
          [from = source.in_place(), to = target.in_place(), width, count] {
            const std::uint64_t to_pitch = to.size() / count;
            const std::uint64_t from_pitch = from.size() / count;
            for (std::uint64_t row = 0; row < count; ++row)
              std::memcpy(&to[row * to_pitch], &from[row * from_pitch], width);
          }};
}

StepsBaseline steps_baseline(const StepBuffers& buffers, unsigned steps) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(buffers.x)) return cuda_steps_baseline(buffers, steps);
#endif
  const auto accumulate = [](const Buffer& to, const Buffer& from) {
    auto* const sums = static_cast<unsigned*>(to.address());
    const auto* const terms = static_cast<const unsigned*>(from.address());
    for (unsigned i = 0; i < StepBuffers::words; ++i) sums[i] += terms[i];
  };
  return {"a loop",
          [=] {
            for (unsigned step = 0; step < steps; ++step) {
              accumulate(buffers.x, buffers.seed);
              std::memcpy(buffers.y.address(), buffers.x.address(), buffers.x.size());
              accumulate(buffers.sum, buffers.y);
            }
          },
          [] {}};
}

#ifndef PEERLANE_HAS_CUDA
std::unique_ptr<CopyBaseline> nccl_baseline(const Buffer& /*source*/, const Buffer& /*target*/) {
  throw Error(Errc::unavailable, "this program was built without the CUDA Toolkit");
}
#endif

std::unique_ptr<LaunchBaseline> launch_baseline([[maybe_unused]] const KernelSource& kernel,
                                                const Buffer& counter) {
#ifdef PEERLANE_HAS_CUDA
  if (!is_on_host(counter)) return cuda_launch_baseline(kernel, counter);
#endif
  return std::make_unique<DirectCall>(counter);
}

}  // namespace peerlane::bench
