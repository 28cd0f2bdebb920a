#include "runtime/captured_graph.hpp"

#include "base/log.hpp"
#include "runtime/captured_graphs.hpp"

namespace peerlane::runtime {
namespace {

using State = device::CapturedHalf::State;

std::string awaited_by(const GraphHalf& half, const State& state) {
  const std::string partner =
      fmt::format("the {} of id {}{}", transfer::name_of(transfer::opposite(half.side)), half.id,
                  half.peer.empty() ? "" : " on " + quote(half.peer));
  if (!state.was_bound) return "the capture of " + partner;
  return (half.side == Side::send ? "the replay before it of " : "a replay of ") + partner;
}

/// Null unless the half fails its graph now.
Failure verdict_on(const GraphHalf& half, const State& state, Time now) {
  const bool is_parked = state.parked_since != never;
  if (state.cause) {
    // A partner may leave after the last replay, or before the first.
    const Errc code = state.cause->code();
    const bool has_left = code == Errc::cancelled || code == Errc::peer_lost;
    if (is_parked || (!state.was_bound && !has_left)) return state.cause;
  }
  if (state.is_posted && !half.has_nodes)
    return make_failure(Errc::invalid_argument,
                        "nothing in its graph waits for it, so no replay gets its bytes; wait for "
                        "it before the capture ends");
  if (!is_parked || now < after(state.parked_since, half.timeout)) return {};
  return make_failure(Errc::timeout,
                      "timed out: a replay has waited {:.3g} s for {}; replay both graphs equally "
                      "often, or raise `.timeout`",
                      seconds(half.timeout), awaited_by(half, state));
}

}  // namespace

std::shared_ptr<std::byte> allocate_for_graph(DeviceState& device, backend::Space space,
                                              std::uint64_t bytes) {
  const bool is_pinned = space == backend::Space::pinned;
  // A graph keeps its runtime, and so both pools.
  const std::shared_ptr<memory::Pool> pool(
      device.server.pinned, is_pinned ? device.server.pinned.get() : &device.server.pool);
  const Address block = pool->allocate(bytes);
  if (auto memory = memory::hold(pool, block != 0 ? block : pool->squeeze_in(bytes))) return memory;
  raise(
      Errc::out_of_memory,
      "a captured transfer needs {} bytes, and the {} of {} has no room; drop buffers, or destroy "
      "graphs",
      bytes, is_pinned ? "pinned pool (limits.pinned_pool_bytes)" : "pool", device.label);
}

CapturedOperation::CapturedOperation(DeviceState& where, std::string what)
    : Operation(where, Work::compute), name("captured " + std::move(what)) {
  failure = make_failure(Errc::invalid_argument,
                         "{} runs with each replay of its graph, and has no result of its own; "
                         "synchronise the replay's stream, and then call sync()",
                         full_name());
  std::ignore = settle();
}

const kernels::GraphWords& CapturedGraph::words(DeviceState& device) {
  if (words_) return *words_;
  auto made = make_pinned<kernels::GraphWords>(device);
  const std::lock_guard lock(mutex_);
  made->has_failed = failure_ != nullptr ? 1 : 0;
  return *(words_ = std::move(made));
}

void CapturedGraph::order(CapturedOperation& operation, Into into, bool is_receive) {
  std::vector<scheduler::Conflict> conflicts;
  {
    const std::lock_guard lock(mutex_);
    for (const scheduler::Access& access : operation.accesses)
      accesses_->find_conflicts(access, conflicts);
  }
  for (const scheduler::Conflict& each : conflicts) {
    auto& earlier = static_cast<CapturedOperation&>(*each.earlier);
    is_receive ? operation.earlier.push_back(&earlier) : join(earlier, into);
  }
}

void CapturedGraph::enter(CapturedOperation& operation, Into into,
                          std::span<const detail::View> views, std::optional<GraphHalf> half) {
  operation.graph = weak_from_this();
  operations_.push_back(&operation);
  operation.retain();
  {
    const Scheduler::Section section(scheduler_);
    for (const detail::View& view : views) {
      for (Region* region : regions_of(view))
        ++regions_.emplace_back(&memory_of(view).state, region).second->uses;
    }
  }
  std::unique_lock lock(mutex_);
  std::vector<scheduler::Conflict> known;
  for (scheduler::Access& access : operation.accesses) accesses_->add(access, known);
  if (half) (operation.half = &halves_.emplace_back(*half))->operation = &operation;
  if (half) devices_.insert(&operation.device);
  const Failure failure = failure_;
  lock.unlock();
  if (half && failure) {
    half->captured->release();
    half->stop(failure);
  }
  if (!half || half->side == Side::send) return add_nodes(operation, into);
  half->captured->add_post(into.capture.stream());
  operation.end = into.capture.stream().record();
  operation.stream = into.stream.handle();
}

// A graph may run its branches one after the other, in any order. So halves are put in a row.
void CapturedGraph::add_nodes(CapturedOperation& operation, Into into) {
  for (CapturedOperation* earlier : operation.earlier) join(*earlier, into);
  operation.earlier = {};
  if (operation.half != nullptr && last_half_ != nullptr) join(*last_half_, into);
  operation.add_nodes(into.capture.stream());
  operation.end = into.capture.stream().record();
  operation.stream = into.stream.handle();
  if (operation.half == nullptr) return;
  last_half_ = &operation;
  const std::lock_guard lock(mutex_);
  operation.half->has_nodes = true;
}

void CapturedGraph::join(CapturedOperation& operation, Into into) {
  const bool lacks_nodes = operation.half != nullptr && !operation.half->has_nodes;
  if (lacks_nodes && !into.capture.is_of(*operation.device.context))
    raise(Errc::invalid_argument, "the first wait for {} must be on a stream of that device",
          operation.full_name());
  if (operation.end && operation.stream != into.stream.handle())
    into.capture.stream().wait(operation.end);
  if (lacks_nodes) add_nodes(operation, into);
}

bool CapturedGraph::has_nodes_of(const device::CapturedHalf* captured) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(halves_, [&](const GraphHalf& each) {
    return each.captured.get() == captured && each.has_nodes;
  });
}

void CapturedGraph::before_release(const device::Done& callback) {
  std::unique_lock lock(mutex_);
  const Failure failure = failure_;
  if (!failure) return before_release_.push_back(callback);
  lock.unlock();
  callback(failure);
}

void CapturedGraph::expire_in(const CapturedOperation& operation, std::chrono::nanoseconds span) {
  const std::lock_guard lock(mutex_);
  if (accesses_ && operation.half != nullptr)
    operation.half->timeout = std::min(operation.half->timeout, span);
}

std::vector<device::Done> CapturedGraph::stops_if(
    const std::function<bool(const GraphHalf&)>& is_chosen) {
  std::vector<device::Done> stops;
  const std::lock_guard lock(mutex_);
  for (const GraphHalf& half : halves_) {
    if (is_chosen(half)) stops.push_back(half.stop);
  }
  return stops;
}

void CapturedGraph::abandon(IdRange ids, std::string_view peer, const Failure& cause,
                            bool even_paired) {
  const auto stops = stops_if([&](const GraphHalf& half) {
    return half.id >= ids.begin && half.id < ids.end && (peer.empty() || half.peer == peer);
  });
  // A group that ends in order has waited for its replays, and nobody could be told of later ones.
  if (const std::lock_guard lock(mutex_); !stops.empty() && peer.empty() && !even_paired)
    words_->traps = 1;
  for (const device::Done& stop : stops) stop(cause);
}

void CapturedGraph::stop_sends(const Failure& cause) {
  const auto is_send = [](const GraphHalf& half) { return half.side == Side::send; };
  for (const device::Done& stop : stops_if(is_send)) stop(cause);
}

bool CapturedGraph::look(Time now, const GraphHalf* only) {
  Failure found;
  {
    const std::lock_guard lock(mutex_);
    if (halves_.empty()) return false;
    for (const GraphHalf& half : halves_) {
      if (only != nullptr && only != &half) continue;
      const State state = half.captured->look(now);
      if (const Failure cause = failure_ || found ? nullptr : verdict_on(half, state, now))
        found = make_failure(cause->code(), "{}: {}", half.operation->full_name(), cause->what());
    }
  }
  if (found) fail(found, true);
  return true;
}

void CapturedGraph::fail(const Failure& cause, bool is_news) {
  bool has_receives = false;
  {
    const Scheduler::Section section(scheduler_);
    all_.note_failure(section);
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = cause;
    if (is_news) {
      untold_ = devices_;
      for (const device::Done& callback : before_release_) callback(cause);
      fail_readers(section);
    }
    if (words_) words_->has_failed = 1;
    has_receives = std::ranges::count(halves_, Side::receive, &GraphHalf::side) > 0;
  }
  attempt([&] {
    for (const device::Done& stop : stops_if([](const GraphHalf&) { return true; })) stop(cause);
    if (!is_news) return;
    // The caller's own kernels may carry what it has not received into any of them.
    if (has_receives)
      all_.stop_sends(make_failure(Errc::dependency_failed,
                                   "it may send the results of a CUDA graph that failed with {} "
                                   "[{}]; capture both sides again",
                                   to_string(cause->code()), cause->what()));
    log::error(fmt::format("a CUDA graph has failed, and its sends and receives move no more: {}",
                           cause->what()));
  });
  const std::lock_guard lock(mutex_);
  for (const GraphHalf& half : halves_) half.captured->release();
}

Failure CapturedGraph::spoiled_input(const scheduler::Access& access) {
  if (!accesses_ || !access.reads) return {};
  std::vector<scheduler::Conflict> conflicts;
  accesses_->find_conflicts(access, conflicts);
  if (std::ranges::none_of(conflicts, &scheduler::Conflict::reads_result)) return {};
  return make_failure(Errc::dependency_failed,
                      "it needs the result of a CUDA graph that failed with {} [{}]; accept "
                      "those bytes with sync()",
                      to_string(failure_->code()), failure_->what());
}

void CapturedGraph::fail_readers(const Scheduler::Section& section) {
  for (scheduler::Journal* journal : section.journals()) {
    for (Operation& operation : journal->unsettled()) {
      for (const scheduler::Access& access : operation.accesses) {
        if (const Failure cause = spoiled_input(access)) section.graph().fail(operation, cause);
      }
    }
  }
  section.graph().run();
}

void CapturedGraph::check_devices() {
  std::unique_lock lock(mutex_);
  const std::set<const DeviceState*> devices = devices_;
  lock.unlock();
  for (const DeviceState* device : devices) {
    const Failure loss = Scheduler::Section(scheduler_).unusable(*device);
    if (loss && loss->code() == Errc::device_lost) fail(loss, true);
  }
}

void CapturedGraph::note_skips() {
  if (failure_ && words_ && words_->has_skipped.exchange(0) != 0) untold_ = devices_;
}

void CapturedGraph::take_failure(std::map<const DeviceState*, Failure>& unseen,
                                 const DeviceState* device) {
  const std::lock_guard lock(mutex_);
  note_skips();
  std::erase_if(untold_, [&](const DeviceState* each) {
    if (device != nullptr && each != device) return false;
    unseen.try_emplace(each, failure_);
    return true;
  });
}

Failure CapturedGraph::refusal_of(const scheduler::Access& access, bool has_stream) {
  const std::lock_guard lock(mutex_);
  note_skips();
  if (Failure spoiled = untold_.empty() ? nullptr : spoiled_input(access)) return spoiled;
  if (!accesses_ || has_stream) return {};
  std::vector<scheduler::Conflict> conflicts;
  accesses_->find_conflicts(access, conflicts);
  if (conflicts.empty()) return {};
  return make_failure(Errc::invalid_argument,
                      "a CUDA graph uses these bytes, in {}, and its replays cannot be seen; pass "
                      "their stream as `.stream`, and wait there before the next one",
                      conflicts.front().earlier->full_name());
}

void CapturedGraph::list_parked(std::vector<Pending>& list, Time now) {
  const std::lock_guard lock(mutex_);
  for (const GraphHalf& half : halves_) {
    const State state = half.captured->look(now);
    if (failure_ || state.parked_since == never) continue;
    list.push_back({.operation = half.operation->describe(),
                    .device = half.operation->device.index,
                    .side = half.side,
                    .id = half.id,
                    .peer = half.peer,
                    .age = now - state.parked_since,
                    .waits_for = awaited_by(half, state),
                    .bytes = half.bytes});
  }
}

void CapturedGraph::close() {
  std::vector<Pending> parked;
  list_parked(parked, Clock::now());
  fail(make_failure(Errc::shutting_down,
                    "the runtime was closed before a replay of its CUDA graph had ended; "
                    "synchronise first, and replay no more"),
       !parked.empty());
  look(Clock::now());
}

void CapturedGraph::end() {
  const Failure cause = make_failure(
      Errc::cancelled, "its CUDA graph was destroyed; keep both graphs, or capture both again");
  for (const device::Done& stop : stops_if([](const GraphHalf&) { return true; })) stop(cause);
  const std::lock_guard turn(adding);
  std::deque<GraphHalf> halves;
  {
    const std::lock_guard lock(mutex_);
    halves.swap(halves_);
    accesses_.reset();
  }
  for (const GraphHalf& half : halves) half.captured->retire();
  for (CapturedOperation* operation : std::exchange(operations_, {})) {
    operation->add_nodes = {};
    operation->end.reset();
    store_.release(operation);
  }
  Scheduler::Section section(scheduler_);
  for (const auto& [device, region] : std::exchange(regions_, {}))
    section.release(*device, *region);
}

}  // namespace peerlane::runtime
