// Built without sanitizers, which cannot follow a switch of stacks. Kernels are not instrumented
// either, so no instrumented frame ever spans one.
#include "backend/host/block_runner.hpp"

#include <sys/mman.h>

#include <array>
#include <cstdint>
#include <memory>
#include <new>

#include "backend/host/fiber.hpp"

namespace peerlane::backend::host {
namespace {

constexpr unsigned warp_size = 32;
// Not a power of two, so that the tops of the stacks fall into different cache sets.
constexpr std::size_t stack_bytes = 256 * 1024 + 320;
constexpr std::size_t stacks_bytes = stack_bytes * abi::max_block_threads;
// Guard pages would cost two mappings a fiber, and a process may have only 65,530.
constexpr std::uint64_t canary = 0x6e616c7265657021;

class BlockRunner : private abi::Block {
 public:
  static BlockRunner& of_this_thread() {
    thread_local const auto runner = std::make_unique<BlockRunner>();
    return *runner;
  }

  BlockRunner()
      : abi::Block{},
        stacks_(mmap(nullptr, stacks_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0)) {
    if (stacks_ != MAP_FAILED) madvise(stacks_, stacks_bytes, MADV_NOHUGEPAGE);
  }
  BlockRunner(const BlockRunner&) = delete;
  BlockRunner& operator=(const BlockRunner&) = delete;
  ~BlockRunner() {
    if (stacks_ != MAP_FAILED) munmap(stacks_, stacks_bytes);
  }

  const char* run(const abi::Entry& entry, const abi::Block& block) {
    if (stacks_ == MAP_FAILED) return "there is no memory for its threads' stacks";
    static_cast<abi::Block&>(*this) = block;
    next_thread = 0;
    barrier = on_barrier;
    exchange = on_exchange;
    fault = on_fault;
    count_ = size.x * size.y * size.z;
    entry_ = &entry;
    fault_ = nullptr;

    unsigned fibers = 0;
    while (next_thread < count_ && fault_ == nullptr) start_fiber(fibers++);
    while (waiting_ > 0 && fault_ == nullptr) {
      if (!release_warps() && !release_block()) {
        fault_ = "its threads wait for each other at different barriers, or with different masks";
      }
    }
    for (unsigned i = 0; i < fibers; ++i) {
      if (*stack_bottom(i) != canary) fault_ = "a thread overflowed its 256 KiB stack";
    }
    if (fault_ != nullptr) abandon_fibers();
    return fault_;
  }

 private:
  enum class State : std::uint8_t { running_or_done, at_barrier, at_exchange };

  struct Thread {
    Fiber* fiber = nullptr;
    State state = State::running_or_done;
    unsigned mask = 0;
    unsigned long long value = 0;
  };

  [[nodiscard]] std::uint64_t* stack_bottom(unsigned fiber) const {
    return static_cast<std::uint64_t*>(stacks_) + fiber * (stack_bytes / sizeof canary);
  }

  void start_fiber(unsigned number) {
    *stack_bottom(number) = canary;
    running_ = &fibers_[number];
    running_->start({reinterpret_cast<std::byte*>(stack_bottom(number)), stack_bytes}, [] {
      BlockRunner& self = of_this_thread();
      self.entry_->run(&self);
    });
  }

  void park(unsigned thread, State state) {
    threads_[thread].state = state;
    threads_[thread].fiber = running_;
    ++waiting_;
    running_->pause();
  }

  void resume(unsigned thread) {
    if (fault_ != nullptr) return;
    threads_[thread].state = State::running_or_done;
    --waiting_;
    running_ = threads_[thread].fiber;
    running_->resume();
  }

  /// The lanes that `thread` waits with, if all of them have come; else 0.
  [[nodiscard]] unsigned complete_group(unsigned thread) const {
    const unsigned first = thread - thread % warp_size;
    const unsigned mask = threads_[thread].mask;
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < warp_size && first + lane < count_; ++lane) {
      const Thread& other = threads_[first + lane];
      if ((mask >> lane & 1U) == 0 || other.state == State::running_or_done) continue;
      if (other.state != State::at_exchange || other.mask != mask) return 0;
      lanes |= 1U << lane;
    }
    return lanes;
  }

  bool release_warps() {
    bool released = false;
    for (unsigned thread = 0; thread < count_ && fault_ == nullptr; ++thread) {
      while (threads_[thread].state == State::at_exchange && fault_ == nullptr) {
        lanes_ = complete_group(thread);
        if (lanes_ == 0) break;
        const unsigned first = thread - thread % warp_size;
        for (unsigned lane = 0; lane < warp_size; ++lane)
          values_[lane] = threads_[first + lane].value;
        for (unsigned lane = 0; lane < warp_size; ++lane) {
          if ((lanes_ >> lane & 1U) != 0) resume(first + lane);
        }
        released = true;
      }
    }
    return released;
  }

  bool release_block() {
    arrived_ = {};
    for (unsigned thread = 0; thread < count_; ++thread) {
      if (threads_[thread].state != State::at_barrier) continue;
      ++arrived_.threads;
      arrived_.votes += threads_[thread].value != 0 ? 1U : 0U;
    }
    if (arrived_.threads != waiting_) return false;
    for (unsigned thread = 0; thread < count_; ++thread) {
      if (threads_[thread].state == State::at_barrier) resume(thread);
    }
    return true;
  }

  void abandon_fibers() {
    for (Fiber& fiber : fibers_) new (&fiber) Fiber;
    threads_ = {};
    waiting_ = 0;
  }

  static abi::BarrierCount on_barrier(abi::Block* block, unsigned thread, bool vote) {
    auto& self = *static_cast<BlockRunner*>(block);
    self.threads_[thread].value = vote ? 1 : 0;
    self.park(thread, State::at_barrier);
    return self.arrived_;
  }

  static abi::Exchange on_exchange(abi::Block* block, unsigned thread, unsigned mask,
                                   unsigned long long value) {
    auto& self = *static_cast<BlockRunner*>(block);
    if ((mask >> thread % warp_size & 1U) == 0) {
      on_fault(block, "a warp operation's mask leaves out the lane that calls it");
    }
    self.threads_[thread].mask = mask;
    self.threads_[thread].value = value;
    self.park(thread, State::at_exchange);
    return {self.lanes_, self.values_.data()};
  }

  static void on_fault(abi::Block* block, const char* reason) {
    auto& self = *static_cast<BlockRunner*>(block);
    self.fault_ = reason;
    self.running_->pause();
  }

  void* stacks_;
  std::array<Fiber, abi::max_block_threads> fibers_;
  std::array<Thread, abi::max_block_threads> threads_;
  const abi::Entry* entry_ = nullptr;
  Fiber* running_ = nullptr;
  unsigned count_ = 0;
  unsigned waiting_ = 0;
  const char* fault_ = nullptr;
  // What the threads that are being released read.
  abi::BarrierCount arrived_{};
  unsigned lanes_ = 0;
  std::array<unsigned long long, warp_size> values_{};
};

}  // namespace

const char* run_block(const abi::Entry& entry, const abi::Block& block) {
  return BlockRunner::of_this_thread().run(entry, block);
}

}  // namespace peerlane::backend::host
