#include "runtime/captured_graphs.hpp"

namespace peerlane::runtime {
namespace {

/// A GPU cannot ring, and nothing tells that a replay has begun.
constexpr std::chrono::milliseconds look_interval{10};

struct LateEnds {
  std::mutex mutex;
  std::vector<std::function<void()>> all;
};

/// Never destroyed: what is left at the process's exit must not be freed.
LateEnds& late_ends() {
  static auto* const instance = new LateEnds;
  return *instance;
}

}  // namespace

CapturedGraphs::CapturedGraphs(Scheduler& scheduler, scheduler::OperationStore& store,
                               Worker& callback_thread)
    : scheduler_(scheduler),
      store_(store),
      callback_thread_(callback_thread),
      watcher_("pl-replays", look_interval, [this] {
        bool has_halves = false;
        for (const auto& graph : all()) has_halves |= graph->look(Clock::now());
        return has_halves;
      }) {
  scheduler.on_device_lost([this](const Failure&) {
    for (const auto& graph : all()) graph->check_devices();
  });
  trim();
}

std::vector<std::shared_ptr<CapturedGraph>> CapturedGraphs::all() {
  std::vector<std::shared_ptr<CapturedGraph>> found;
  const std::lock_guard lock(mutex_);
  found.reserve(graphs_.size());
  for (const auto& [id, graph] : graphs_) found.push_back(graph);
  return found;
}

std::shared_ptr<CapturedGraph> CapturedGraphs::of(backend::Capture& capture,
                                                  std::shared_ptr<detail::Service> service) {
  const std::uint64_t id = capture.id();
  std::unique_lock lock(mutex_);
  if (is_closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
  std::shared_ptr<CapturedGraph>& entry = graphs_[id];
  if (entry) return entry;
  std::shared_ptr<CapturedGraph> graph = entry =
      std::make_shared<CapturedGraph>(scheduler_, store_, id, *this);
  count_ = graphs_.size();
  lock.unlock();
  // The driver's thread must not be the one that lets go of the runtime.
  const auto on_end = [this, id, service = std::move(service)]() mutable {
    std::function<void()> end = [this, id, kept = std::move(service)] {
      if (!kept->forked()) remove(id);
    };
    const std::lock_guard again(mutex_);
    if (!is_closed_) return callback_thread_.post(std::move(end));
    const std::lock_guard late(late_ends().mutex);
    late_ends().all.push_back(std::move(end));
  };
  if (const Failure refusal = attempt([&] { capture.at_end(on_end); })) {
    remove(id);
    raise(refusal);
  }
  return graph;
}

void CapturedGraphs::remove(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto entry = graphs_.find(id);
  if (entry == graphs_.end()) return;
  const std::shared_ptr<CapturedGraph> graph = entry->second;
  lock.unlock();
  graph->look(Clock::now());
  lock.lock();
  graph->take_failure(unseen_);
  graphs_.erase(id);
  count_ = graphs_.size();
  if (graphs_.empty()) any_failed_ = false;
  lock.unlock();
  graph->end();
}

void CapturedGraphs::watch() {
  if (const std::lock_guard lock(mutex_); !is_closed_ && !watcher_.start())
    raise(Errc::resource_limit, "no thread could be started to watch replays; check `ulimit -u`");
}

void CapturedGraphs::check_eager(const detail::View& view, bool reads, bool writes, Stream stream,
                                 std::uint64_t piece_limit) {
  if (view.extent.empty() || !may_refuse(stream)) return;
  const Area area = area_of(view, piece_limit);
  scheduler::Access access;
  access.extent = area.bounds;
  access.reads = reads;
  access.writes = writes;
  if (area.mask) access.make_extras().mask = area.mask;
  if (const Failure refusal = refusal_of(access, static_cast<bool>(stream))) raise(refusal);
}

Failure CapturedGraphs::refusal_of(const scheduler::Access& access, bool has_stream) {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, graph] : graphs_) {
    if (Failure refusal = graph->refusal_of(access, has_stream)) return refusal;
  }
  return {};
}

// A call may have passed `check_eager` just before, and enter only now.
void CapturedGraphs::note_failure(const Scheduler::Section& section) {
  any_failed_ = true;
  section.refuse_also_by([this](const Operation& operation) -> Failure {
    for (const scheduler::Access& access : operation.accesses) {
      if (Failure refusal = any_failed_ ? refusal_of(access, true) : nullptr) return refusal;
    }
    return {};
  });
}

void CapturedGraphs::stop_sends(const Failure& cause) {
  for (const auto& graph : all()) graph->stop_sends(cause);
}

void CapturedGraphs::sync(const DeviceState& device) {
  // No server sees a replay, or its fault.
  if (const Failure fault = empty() ? nullptr : device.context->fault()) {
    scheduler_.lost(*device.context, fault);
    raise(fault);
  }
  for (const auto& graph : all()) graph->look(Clock::now());
  const std::lock_guard lock(mutex_);
  for (const auto& [id, graph] : graphs_) graph->take_failure(unseen_, &device);
  if (const auto first = unseen_.extract(&device); !first.empty()) raise(first.mapped());
}

void CapturedGraphs::list_parked(std::vector<Pending>& list) {
  for (const auto& graph : all()) graph->list_parked(list, Clock::now());
}

void CapturedGraphs::abandon(IdRange ids, std::string_view peer, const Failure& cause,
                             bool even_paired) {
  for (const auto& graph : all()) graph->abandon(ids, peer, cause, even_paired);
}

void CapturedGraphs::close() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  watcher_.stop();
  for (const auto& graph : all()) graph->close();
  // The driver tells of a graph's end a moment after the call that has destroyed it.
  const Time limit = Clock::now() + 2 * look_interval;
  for (trim(); !empty() && Clock::now() < limit; trim())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void CapturedGraphs::trim() {
  std::unique_lock lock(late_ends().mutex);
  const auto ends = std::exchange(late_ends().all, {});
  lock.unlock();
  for (const auto& end : ends) end();
}

}  // namespace peerlane::runtime
