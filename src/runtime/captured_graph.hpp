#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "device/captured_half.hpp"
#include "runtime/local_memory.hpp"
#include "runtime/rank_calls.hpp"

namespace peerlane::runtime {

class CapturedGraph;
class CapturedGraphs;

/// A send or a receive of a graph.
struct GraphHalf {
  Side side = Side::send;
  std::uint64_t id = 0;
  std::string peer;  ///< Empty for this runtime.
  std::uint64_t bytes = 0;
  std::chrono::nanoseconds timeout{};  ///< For each replay, from when that begins to wait.
  std::shared_ptr<device::CapturedHalf> captured{};
  /// Ends its pair, or else keeps its turn. It may be called again, and takes other locks.
  device::Done stop{};
  const Operation* operation = nullptr;
  bool has_nodes = false;  ///< A receive gets them at its wait.
};

/// What the future of a captured call refers to. It never enters the scheduler, and has no outcome
/// of its own, so it is settled with a failure that says so.
struct CapturedOperation final : Operation {
  CapturedOperation(DeviceState& where, std::string what);
  [[nodiscard]] std::string describe() const override { return name; }

  static CapturedOperation* of(detail::Completion& completion) noexcept {
    return is_captured(completion) ? static_cast<CapturedOperation*>(&completion) : nullptr;
  }

  const std::string name;
  // Constant once its call has returned, and until its graph has ended.
  std::weak_ptr<CapturedGraph> graph;
  GraphHalf* half = nullptr;
  /// It keeps all that the nodes use, but for the memory of `accesses`.
  std::function<void(backend::Stream&)> add_nodes;

  // Guarded by its graph's `adding`.
  std::vector<CapturedOperation*> earlier;  ///< What its nodes are yet to be ordered after.
  backend::FencePtr end;                    ///< Behind its last node so far.
  void* stream = nullptr;                   ///< Of that node.
};

/// A runtime's part of one CUDA graph of the caller's: its operations, and all that they use.
/// Thread-safe.
///
/// Its halves fail together, since a send may carry what was computed from a receive.
class CapturedGraph : public std::enable_shared_from_this<CapturedGraph> {
 public:
  /// A stream of its capture.
  struct Into {
    backend::Capture& capture;
    Stream stream;
  };

  CapturedGraph(Scheduler& scheduler, scheduler::OperationStore& store, std::uint64_t capture,
                CapturedGraphs& all)
      : id(capture), scheduler_(scheduler), store_(store), all_(all) {}

  const std::uint64_t id;  ///< Its capture's.
  /// Held across the driver's calls, by whoever calls the next four.
  std::mutex adding;

  /// Those of its halves. They are made on `device` when first asked for.
  const kernels::GraphWords& words(DeviceState& device);
  /// Finds what an operation conflicts with, and unless it is a receive, orders the stream after
  /// that. Throws `invalid_argument` if it cannot.
  void order(CapturedOperation& operation, Into into, bool is_receive);
  /// Then takes it in, with its memory and its half, and adds its nodes. Those of a receive would
  /// hold up the sends behind them, so they are left until something waits for it.
  void enter(CapturedOperation& operation, Into into, std::span<const detail::View> views,
             std::optional<GraphHalf> half);
  /// Orders the stream after the operation.
  void join(CapturedOperation& operation, Into into);

  /// Whether that half is one of its own, and has its nodes.
  bool has_nodes_of(const device::CapturedHalf* captured);
  /// `callback` is called when it fails, before any replay is released; or now, if it has failed.
  void before_release(const device::Done& callback);
  /// As `RankCalls` has them.
  void expire_in(const CapturedOperation& operation, std::chrono::nanoseconds span);
  void abandon(IdRange ids, std::string_view peer, const Failure& cause, bool even_paired);
  /// Ends the pairs of its sends, which fails it once a replay needs one.
  void stop_sends(const Failure& cause);

  /// Fails it if a replay waits in vain, for any half or `only` for one. False if it has no halves,
  /// and so needs no look.
  bool look(Time now, const GraphHalf* only = nullptr);
  /// With `is_news`, it is reported even if no replay meets it.
  void fail(const Failure& cause, bool is_news);
  /// Fails it if a device of its halves is lost.
  void check_devices();
  /// For each device of its halves, or only for `device`: moves its failure to `unseen`, if that is
  /// news there. It is again after each replay that it has spoiled.
  void take_failure(std::map<const DeviceState*, Failure>& unseen,
                    const DeviceState* device = nullptr);
  /// Null, or why eager work cannot make that access.
  Failure refusal_of(const scheduler::Access& access, bool has_stream);
  void list_parked(std::vector<Pending>& list, Time now);

  /// Lets all replays through, now and later, with no copy.
  void close();
  /// Once no replay can run: lets go of everything.
  void end();

 private:
  void add_nodes(CapturedOperation& operation, Into into);
  /// Under the lock: makes the failure news again, if a replay has skipped a copy since.
  void note_skips();
  /// Under the lock, once it has failed: null, unless the access reads what the graph writes.
  Failure spoiled_input(const scheduler::Access& access);
  /// The same: fails the eager work with such an access, which may be queued behind a replay.
  void fail_readers(const Scheduler::Section& section);
  std::vector<device::Done> stops_if(const std::function<bool(const GraphHalf&)>& is_chosen);

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  CapturedGraphs& all_;

  // Guarded by `adding`.
  std::vector<CapturedOperation*> operations_;  ///< Each with a reference.
  std::vector<std::pair<DeviceState*, Region*>> regions_;
  CapturedOperation* last_half_ = nullptr;  ///< That has its nodes.

  std::mutex mutex_;  ///< After the scheduler's lock, and never held across a call of the driver's.
  std::shared_ptr<kernels::GraphWords> words_;
  std::optional<scheduler::AccessTable> accesses_{std::in_place};
  std::deque<GraphHalf> halves_;
  std::vector<device::Done> before_release_;
  Failure failure_;
  std::set<const DeviceState*> devices_;  ///< Of its halves.
  std::set<const DeviceState*> untold_;   ///< Those whose `sync` is to throw the failure.
};

/// From one of the device's pools, whose pinned memory all of the runtime's GPUs reach. It waits
/// for no kernel. Throws `out_of_memory`.
std::shared_ptr<std::byte> allocate_for_graph(DeviceState& device, backend::Space space,
                                              std::uint64_t bytes);

template <class Words>
std::shared_ptr<Words> make_pinned(DeviceState& device) {
  const auto memory = allocate_for_graph(device, backend::Space::pinned, sizeof(Words));
  return {memory, new (memory.get()) Words{}};
}

}  // namespace peerlane::runtime
