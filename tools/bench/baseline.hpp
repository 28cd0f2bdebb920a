// What an expert would write without peerlane. A baseline works on the very buffers that peerlane
// is timed on, while peerlane has nothing queued on them.
#pragma once

#include <peerlane/peerlane.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace peerlane::bench {

class CopyBaseline {
 public:
  CopyBaseline() = default;
  CopyBaseline(const CopyBaseline&) = delete;
  CopyBaseline& operator=(const CopyBaseline&) = delete;
  virtual ~CopyBaseline() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  /// Runs `calls` to it while another baseline, made later, is alive.
  virtual void within(const std::function<void()>& calls) { calls(); }
  /// Untimed, whenever the source has changed.
  virtual void prepare() {}
  /// Starts to copy these bytes of the source to the same place in the target.
  virtual void copy(std::uint64_t offset, std::uint64_t bytes) = 0;
  virtual void wait() = 0;
  /// Untimed, after the wait: puts the bytes where they are checked, if the copy did not.
  virtual void deliver(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) {}
};

/// Which block of the source goes to which of the target.
struct BlockLists {
  std::vector<std::uint64_t> from;
  std::vector<std::uint64_t> to;
};

/// Moves the pieces of a view, within what the `direct` route reaches.
struct ViewBaseline {
  std::string name;
  /// Untimed, whenever the lists have changed.
  std::function<void()> prepare;
  /// Returns once they have arrived.
  std::function<void()> move;
};

/// `lists` outlives the result, and keeps its length. The first is the fastest.
std::vector<ViewBaseline> blocks_baselines(const Buffer& source, const Buffer& target,
                                           std::uint64_t block_bytes, const BlockLists& lists);
/// For `count` rows of `width` bytes, spread evenly over each buffer.
ViewBaseline rows_baseline(const Buffer& source, const Buffer& target, std::uint64_t width,
                           std::uint64_t count);

/// NCCL's send and receive between two GPUs, or within one. Throws `unavailable` without it.
std::unique_ptr<CopyBaseline> nccl_baseline(const Buffer& source, const Buffer& target);

/// Launches a kernel that adds `value` to the one number in a buffer.
class LaunchBaseline {
 public:
  LaunchBaseline() = default;
  LaunchBaseline(const LaunchBaseline&) = delete;
  LaunchBaseline& operator=(const LaunchBaseline&) = delete;
  virtual ~LaunchBaseline() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  virtual void launch(unsigned value, unsigned times) = 0;
  virtual void wait() = 0;
};

/// The buffers of a loop whose step adds `seed` to `x`, copies that to `y`, and adds `y` to `sum`.
struct StepBuffers {
  static constexpr unsigned words = 1024;
  static constexpr unsigned block = 256;
  /// `accumulate` is both of those additions.
  static constexpr const char* source = R"(
    __global__ void accumulate(unsigned* to, const unsigned* from) {
      const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
      to[i] += from[i];
    }
    __global__ void copy(uint4* to, const uint4* from) { to[threadIdx.x] = from[threadIdx.x]; })";

  Buffer seed;
  Buffer x;
  Buffer y;
  Buffer sum;
};

/// Runs that loop, whose buffers are all of one context.
struct StepsBaseline {
  std::string name;
  std::function<void()> start;
  std::function<void()> wait;
};
StepsBaseline steps_baseline(const StepBuffers& buffers, unsigned steps);

/// The device's own allocator, and its own copy from pageable memory.
class MemoryBaseline {
 public:
  MemoryBaseline() = default;
  MemoryBaseline(const MemoryBaseline&) = delete;
  MemoryBaseline& operator=(const MemoryBaseline&) = delete;
  virtual ~MemoryBaseline() = default;

  [[nodiscard]] virtual const char* allocator() const = 0;
  [[nodiscard]] virtual const char* writer() const = 0;
  virtual void allocate_and_free(std::uint64_t bytes) = 0;
  /// Returns once the bytes are in the buffer.
  virtual void write(std::span<const std::byte> bytes) = 0;
};

std::unique_ptr<MemoryBaseline> memory_baseline(const Buffer& target);

/// Beside `staged`, it is one crossing of the bus with pinned memory: the bound for any staging.
std::unique_ptr<CopyBaseline> copy_baseline(const Buffer& source, const Buffer& target,
                                            Route route);
std::unique_ptr<LaunchBaseline> launch_baseline(const KernelSource& kernel, const Buffer& counter);

// For those above, where a GPU is involved.
std::unique_ptr<MemoryBaseline> cuda_memory_baseline(const Buffer& target);
std::vector<ViewBaseline> cuda_blocks_baselines(const Buffer& source, const Buffer& target,
                                                std::uint64_t block_bytes, const BlockLists& lists);
ViewBaseline cuda_rows_baseline(const Buffer& source, const Buffer& target, std::uint64_t width,
                                std::uint64_t count);
std::unique_ptr<CopyBaseline> cuda_copy_baseline(const Buffer& source, const Buffer& target,
                                                 Route route);
std::unique_ptr<LaunchBaseline> cuda_launch_baseline(const KernelSource& kernel,
                                                     const Buffer& counter);

StepsBaseline cuda_steps_baseline(const StepBuffers& buffers, unsigned steps);

inline bool is_on_host(const Buffer& buffer) { return buffer.device().info().name == "host"; }

}  // namespace peerlane::bench
