#pragma once

#include <map>

#include "memory/periodic_task.hpp"
#include "runtime/captured_graph.hpp"

namespace peerlane::runtime {

/// The caller's CUDA graphs that hold operations of one runtime. It follows their lives, and
/// watches the replays of their halves. Thread-safe.
class CapturedGraphs {
 public:
  CapturedGraphs(Scheduler& scheduler, scheduler::OperationStore& store, Worker& callback_thread);

  [[nodiscard]] bool empty() const noexcept { return count_.load(std::memory_order_relaxed) == 0; }

  /// If not, `check_eager` throws for no view with that `stream`.
  [[nodiscard]] bool may_refuse(Stream stream) const noexcept {
    return !empty() && (!stream || any_failed_);
  }

  /// That of the capture. A new one keeps `service`, this runtime, until the graph is gone.
  std::shared_ptr<CapturedGraph> of(backend::Capture& capture,
                                    std::shared_ptr<detail::Service> service);
  /// Once a graph has got a half. Throws `resource_limit`.
  void watch();

  /// Throws unless eager work may touch the view so. Nothing would order it against a replay
  /// without a `stream`.
  void check_eager(const detail::View& view, bool reads, bool writes, Stream stream,
                   std::uint64_t piece_limit);
  /// Throws a failure of the device's graphs that it has not thrown before.
  void sync(const DeviceState& device);
  void list_parked(std::vector<Pending>& list);
  /// As `RankCalls` has it.
  void abandon(IdRange ids, std::string_view peer, const Failure& cause, bool even_paired);
  void close();

  // For a graph that fails.
  void note_failure(const Scheduler::Section& section);
  /// As `CapturedGraph` has it, for all.
  void stop_sends(const Failure& cause);

  /// Lets go of what graphs have kept that ended after their runtime was closed, any runtime. That
  /// may wait for running kernels, so no thread does it in the background.
  static void trim();

 private:
  std::vector<std::shared_ptr<CapturedGraph>> all();
  void remove(std::uint64_t id);
  Failure refusal_of(const scheduler::Access& access, bool has_stream);

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  Worker& callback_thread_;
  std::atomic<std::size_t> count_{0};
  std::atomic<bool> any_failed_{false};

  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<CapturedGraph>> graphs_;
  std::map<const DeviceState*, Failure> unseen_;  ///< Of graphs that are gone.
  bool is_closed_ = false;

  memory::PeriodicTask watcher_;
};

}  // namespace peerlane::runtime
