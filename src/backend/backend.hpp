// The interface of a back end. Arguments are checked above it. Unless a contract says otherwise,
// a call throws `Error` when the device refuses, and leaves the thread's current context as it was.
#pragma once

#include <peerlane/detail/argument.hpp>
#include <peerlane/device_info.hpp>
#include <peerlane/kernel.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/tensor_map.hpp>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/code.hpp"
#include "backend/segment.hpp"
#include "base/extent.hpp"
#include "base/failure.hpp"
#include "views/selection.hpp"

namespace peerlane::backend {

class Context;

/// A point in a stream. It exists only once recorded, so nothing can wait for one that was not, and
/// it is reused only once nobody holds it. Thread-safe.
class Fence {
 public:
  /// `timeline` names the stream, and `ordinal` grows along it.
  Fence(std::uint64_t timeline, std::uint64_t ordinal) : timeline_(timeline), ordinal_(ordinal) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  virtual ~Fence() = default;

  /// Asks the device whether all before the fence has ended. If that was through a fault, it sets
  /// `fault`. Does not throw.
  bool poll(Failure& fault) {
    if (!query(fault)) return false;
    mark_passed();
    return true;
  }

  /// For when a later fence of the stream has passed, or work that waited for this one has ended.
  void mark_passed() noexcept { passed_.store(true, std::memory_order_release); }
  /// Whether it is known to have passed.
  [[nodiscard]] bool passed() const noexcept { return passed_.load(std::memory_order_acquire); }
  [[nodiscard]] std::uint64_t timeline() const noexcept { return timeline_; }

  /// Whether it is known to lie in a stream of `context`, one of the same back end.
  [[nodiscard]] virtual bool is_of(const Context& /*context*/) const noexcept { return false; }

  /// Whether waiting for this fence includes waiting for `other`.
  [[nodiscard]] bool covers(const Fence& other) const noexcept {
    return timeline_ == other.timeline_ && ordinal_ >= other.ordinal_;
  }

 private:
  virtual bool query(Failure& fault) = 0;

  std::uint64_t timeline_;
  std::uint64_t ordinal_;
  std::atomic<bool> passed_{false};
};

using FencePtr = std::shared_ptr<Fence>;

/// A reading of a device's clock.
class Timestamp {
 public:
  Timestamp() = default;
  Timestamp(const Timestamp&) = delete;
  Timestamp& operator=(const Timestamp&) = delete;
  virtual ~Timestamp() = default;

  /// Both are of one context, and a fence behind each has passed.
  [[nodiscard]] virtual std::chrono::nanoseconds since(const Timestamp& start) const = 0;
};

struct Launch {
  const Function* function = nullptr;
  Geometry geometry;
  /// Laid out as `function->parameters` says, and taken when the call returns.
  std::span<const std::byte> arguments;
};

class Stream;

/// Launches in a row, which the driver has prepared together. It keeps their modules loaded.
class LaunchGraph {
 public:
  LaunchGraph() = default;
  LaunchGraph(const LaunchGraph&) = delete;
  LaunchGraph& operator=(const LaunchGraph&) = delete;
  virtual ~LaunchGraph() = default;

  /// In a stream of its context, from one thread at a time. It also waits for its last launch.
  virtual void launch(Stream& stream) = 0;
};

/// Whose memory a copy writes and reads; null is pinned host memory. One is the stream's context;
/// another can only be `to`, once `enable_peer` has accepted it.
struct Ends {
  const Context* to = nullptr;
  const Context* from = nullptr;
};

/// An in-order, asynchronous queue of device work, used by one thread at a time. No extent is
/// empty, and host memory is pinned.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  // Order must hold whatever else fails, so these two do not throw: if the device refuses, they
  // wait on the host instead. A fence may come from any context of the same back end.
  virtual void wait(const FencePtr& fence) = 0;
  virtual FencePtr record() = 0;

  virtual void copy(Address to, Extent from, Ends ends) = 0;
  virtual void copy(const Box& box, Ends ends) = 0;
  /// Only on `host`, where a function can do a kernel's work.
  virtual void call(const std::function<void()>& /*work*/) {}
  /// `pattern` is the first 8 bytes of the endless sequence that starts at `to.begin`.
  virtual void fill(Extent to, std::uint64_t pattern) = 0;
  virtual void launch(const Launch& launch) = 0;
  /// Reads the clock when the stream gets here.
  virtual std::shared_ptr<const Timestamp> stamp() = 0;

  // Only on a GPU. A *word* is 4 bytes of pinned memory, which the host reads and writes without
  // the driver.
  /// Once all before it is visible everywhere.
  virtual void write_word(Address /*word*/, std::uint32_t /*value*/) {}
  /// Holds later work back until the word has reached `value`, counting round the circle. The
  /// driver cannot see this order, so the host must be able to end the wait.
  virtual void wait_for_word(Address /*word*/, std::uint32_t /*value*/) {}
  /// Whether all that it holds has ended well.
  virtual bool is_idle() { return false; }

  /// Gives up on work that may never end; only the destructor may follow. Until it does end,
  /// nothing waits for it: memory and modules are not freed, and `Context::check_not_stuck` throws.
  virtual void abandon() {}

  static constexpr std::size_t chain_length = 16;
  /// Makes all of these launches, in order and for less than each would cost alone; or none, and
  /// returns false. Does not throw.
  virtual bool launch_chain(std::span<const Launch, chain_length> /*launches*/) { return false; }
};

enum class Space { device, pinned };

/// Who can reach a piece of memory.
struct Reach {
  bool is_pinned = false;  ///< It is a GPU's pinned memory, and not the device's own.
  /// The GPUs that peer access does not open it to, as `Context::gpu_bit`.
  std::uint32_t closed_to = 0;

  Reach& operator|=(Reach other) noexcept {
    return *this = {is_pinned || other.is_pinned, closed_to | other.closed_to};
  }
};

/// What is known of the application's memory.
struct Inspection {
  Reach reach{};
  Sharing sharing = Sharing::none;
  /// Of memory that is shared by descriptors: what `Context::share` would give at this moment.
  std::shared_ptr<ApplicationSegment> segment{};
};

/// What a GPU's kernels need to see the bytes that an RDMA adapter has written to its memory.
enum class RdmaWrites { unsupported, ordered, need_flush };

/// One of the caller's streams that is being captured into a CUDA graph, for the length of a call.
class Capture {
 public:
  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  virtual ~Capture() = default;

  /// The same for all streams of one capture, and never used again in the process.
  [[nodiscard]] virtual std::uint64_t id() const noexcept = 0;
  /// Whether the stream belongs to `context`, one of the same back end.
  [[nodiscard]] virtual bool is_of(const Context& context) const noexcept = 0;
  /// Its work becomes nodes of the graph. Its fences order only streams of the same capture, and
  /// must not be polled. It copies only within its context.
  virtual Stream& stream() noexcept = 0;
  /// Calls `on_end` once the graph, its copies and its executables are gone and their replays have
  /// ended. That may be on any thread, and must neither block nor call the driver.
  virtual void at_end(std::function<void()> on_end) = 0;
};

/// One device's address space and driver state. Thread-safe. It outlives its streams, fences,
/// functions and memory.
class Context {
 public:
  Context() = default;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const noexcept = 0;
  [[nodiscard]] bool is_host() const noexcept { return info().uuid.empty(); }
  /// One bit. GPUs may share theirs, which can only make `Reach` more cautious.
  [[nodiscard]] virtual std::uint32_t gpu_bit() const noexcept { return 0; }

  /// Dedicates the calling thread, one of ours, to this context, which makes its calls cheaper,
  /// and keeps it on the NUMA node of the GPU.
  virtual void adopt_thread() noexcept = 0;
  /// The same for any thread, for the length of `work`, which runs no user's code and throws
  /// nothing.
  virtual void as_own_thread(const std::function<void()>& work) noexcept { work(); }

  /// On `host`, `on_fence` is called, on any thread, whenever a fence of the stream passes. A GPU's
  /// fences must be polled.
  virtual std::unique_ptr<Stream> make_stream(std::function<void()> on_fence) = 0;
  /// Only on a GPU: one whose kernels get the next free multiprocessor.
  virtual std::unique_ptr<Stream> make_urgent_stream() { return {}; }

  /// Only on a GPU, of launches that are `plain` and need no cluster.
  virtual std::unique_ptr<LaunchGraph> make_graph(std::span<const Launch> /*launches*/) {
    return {};
  }

  /// Returns 0 if there is no memory. Pinned memory is pinned for every context, and lies on the
  /// NUMA node of this one's GPU.
  virtual Address allocate(Space space, std::uint64_t bytes) = 0;
  /// A GPU's memory that is freed without waiting for running kernels, and so only once none uses
  /// it. Of other GPUs, those reach it that `enable_peer` has accepted so far; if it is pinned,
  /// those of `share_pinned_with`. Null if there is no such memory, or none so small.
  virtual std::shared_ptr<Segment> allocate_virtual(Space /*space*/, std::uint64_t /*bytes*/) {
    return {};
  }
  /// `other` is a context of the same back end. Before any allocation.
  virtual void share_pinned_with(const Context& /*other*/) {}
  /// For memory of `allocate`. On a GPU, it may wait for running kernels.
  virtual void free(Space space, Extent extent) noexcept = 0;
  /// Throws `invalid_argument` unless the caller's `extent` is memory of this context.
  virtual Inspection inspect(Extent extent) = 0;
  /// The whole allocations that hold `extent` at this moment, which `inspect` has found to have
  /// that `sharing`. It does not keep them alive. Null if other processes cannot map them. Throws
  /// `invalid_argument` if the memory has gone.
  virtual std::shared_ptr<ApplicationSegment> share(Extent /*extent*/, Sharing /*sharing*/) {
    return {};
  }
  /// Lets a GPU reach that host memory at the same addresses, until the result ends. That end may
  /// wait for running kernels.
  virtual std::shared_ptr<void> pin(Extent /*extent*/) { return {}; }

  /// Device memory that other processes can map, and those peers reach that `enable_peer` has
  /// accepted so far. It may be larger. Null if there is no such memory, or none so small.
  virtual std::shared_ptr<Segment> make_segment(std::uint64_t bytes) = 0;
  /// A segment of the same back end. A GPU may also write it.
  virtual std::unique_ptr<Mapping> map(const Export& memory) = 0;
  // The same two for host memory, which every back end maps, and a GPU pins. Their end may wait for
  // running kernels.
  virtual std::shared_ptr<Segment> make_host_segment(std::uint64_t bytes) {
    return make_segment(bytes);
  }
  virtual std::unique_ptr<Mapping> map_host_segment(const Export& memory) { return map(memory); }
  /// False if this GPU is known to have no access to that one. Of one that the process cannot see,
  /// only `map` tells.
  virtual bool may_reach(const std::string& /*uuid*/) { return true; }

  virtual RdmaWrites rdma_writes() { return RdmaWrites::unsupported; }
  /// Makes those that have ended visible, even to work that is queued already.
  virtual void flush_rdma_writes() {}

  /// Lets this context write to `peer`, another one of the same back end. Returns null, or why not.
  virtual const char* enable_peer(Context& peer) = 0;
  /// This context will not write to `peer`, whatever `enable_peer` said.
  virtual void shun_peer(Context& /*peer*/) noexcept {}

  /// The compiler, its version and its options, for people and for the cache: with the unit and the
  /// files that it includes, this decides what `compile` returns.
  virtual std::string recipe(const KernelSource& source) = 0;
  /// Where the compiler looks for headers without being told.
  virtual std::vector<std::string> system_includes() { return {}; }
  virtual Image compile(const Unit& unit) = 0;
  /// These two may wait for running kernels.
  virtual std::unique_ptr<Module> load(const Image& image) = 0;
  virtual std::unique_ptr<Module> adopt(NativeKernel native) = 0;

  /// `spec` has passed its checks, has all its strides, and needs only features that the device
  /// has.
  virtual TensorMap::Encoded encode(Address /*start*/, const TensorMapSpec& /*spec*/) { return {}; }

  // The caller's streams. These run on the caller's thread, which gives a default stream its
  // meaning. All but `capture` throw `invalid_argument` for one that is being captured.
  virtual void check(peerlane::Stream stream) = 0;
  /// A fence behind what `stream` holds, or null if there can be nothing to wait for.
  virtual FencePtr record(peerlane::Stream stream) = 0;
  /// Orders `stream` after `fence`; on `host`, by making the caller wait.
  virtual void order(peerlane::Stream stream, const Fence& fence) = 0;
  /// Only on a GPU: calls `work` with `stream`, and with whether this context's kernels run there.
  /// `work` records no fence.
  virtual void borrow(peerlane::Stream /*stream*/,
                      const std::function<void(Stream&, bool)>& /*work*/) {}

  /// Null unless `stream` is being captured. The result is confined to this thread, and has the
  /// stream's context current there. Throws `invalid_argument` if the capture is invalidated.
  virtual std::unique_ptr<Capture> capture(peerlane::Stream /*stream*/) { return {}; }

  /// Only on a GPU: waits for all of its work, the application's too.
  virtual void synchronize() noexcept {}
  /// Null, or the `device_lost` failure that has ended this context.
  virtual Failure fault() = 0;
  /// Throws `unavailable` while the work of an abandoned stream runs, as `load` and `adopt` do.
  virtual void check_not_stuck() {}
};

}  // namespace peerlane::backend
