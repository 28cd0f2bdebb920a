#include "runtime/server.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "base/thread.hpp"

#include "runtime/operation_store.hpp"

namespace peerlane::runtime {
namespace {

using namespace std::chrono_literals;

/// The most operations of one lane in a row, before the others get their turn.
constexpr std::size_t burst = 64;
constexpr std::size_t chain_length = backend::Stream::chain_length;
/// The driver blocks its caller once a stream holds about a thousand entries, fences included.
constexpr std::size_t window = 240;
/// With less of a backlog the server has time to fence each operation, which keeps fences tight.
constexpr std::size_t backlog = 8;

/// So many copies in one kernel are a flood. The next are given time to gather: some for each of
/// these, up to about two launches' worth.
constexpr std::size_t flood = 4;
constexpr auto gathering_each = 1500ns;
constexpr auto gathering_most = 16000ns;
/// A kernel takes no more copies once it has this much, so that the first do not wait long.
constexpr std::uint64_t shared_bytes = std::uint64_t{16} << 20;

/// How long a fence waits for a launch that might overlap the one before it.
constexpr auto linger = 20us;

std::atomic_ref<std::uint64_t> word_at(Address flag) {
  return std::atomic_ref(*static_cast<std::uint64_t*>(pointer_to(flag)));
}

/// Whether somebody may be waiting for just this operation.
bool is_awaited(const Operation& operation) {
  return operation.fence_wanted.load(std::memory_order_relaxed) || operation.references() > 1;
}

}  // namespace

Server::Server(const std::string& name, backend::Context& context, transfer::Copier& copier,
               std::size_t lane_count, Reporter& reporter)
    : context_(context),
      copier_(copier),
      reporter_(reporter),
      flags_(context, backend::Space::pinned,
             context.is_host() ? 0 : (lane_count + 1) * cache_line),
      queues_(lane_count),
      staging_in_(make_stream()),
      staging_out_(make_stream()),
      route_copies_(context, copier, signal_flag(lane_count),
                    {[this] { bell_.ring(); },
                     [this](const Failure& fault) { reporter_.lost(context_, fault); }}) {
  for (std::size_t i = 0; i < lane_count; ++i) {
    queues_[i].stream = make_stream();
    queues_[i].signal.flag = signal_flag(i);
  }
  thread_ = start_thread(name, [this] { run(); });
}

std::unique_ptr<backend::Stream> Server::make_stream() {
  return context_.make_stream([this] { bell_.ring(); });
}

/// Cleared; or 0 where there are none.
Address Server::signal_flag(std::size_t queue) {
  if (flags_.extent().empty()) return 0;
  const Address flag = flags_.extent().begin + queue * cache_line;
  word_at(flag) = 0;
  return flag;
}

void Server::submit(Operation& operation) {
  Delivery delivery{.operation = &operation,
                    .lane_gap = operation.lane_gap,
                    .has_waits = !operation.waits.empty()};
  if (operation.lane != nullptr) delivery.queue = static_cast<std::uint16_t>(operation.lane->index);
  delivery.shared_runs = operation.shared_runs & 0x7f;
  if (operation.shared_runs == 1 && operation.live_edges + operation.partner->live_edges == 0) {
    const kernels::Copy copy = operation.only_copy();
    delivery.to = copy.to;
    delivery.from = copy.from;
    delivery.bytes = static_cast<std::uint32_t>(copy.bytes);
  }
  deliveries_.push(delivery);
}

void Server::stop() {
  if (!thread_.joinable()) return;
  post([this] { stopping_ = true; });
  thread_.join();
  queues_.clear();
  staging_in_.reset();
  staging_out_.reset();
  route_copies_.close();
}

void Server::run() {
  context_.adopt_thread();
  for (Spinner spinner; !stopping_;) {
    if (flood_until_ && Clock::now() >= *flood_until_) {
      flood_until_.reset();
      reporter_.catch_up();
    }
    bool progress = flood_until_ || collect();
    for (Queue& queue : queues_) {
      if (!queue.waiting.empty()) progress |= issue(queue);
      if (!queue.open.operations.empty() && Clock::now() >= queue.close_at) close_batch(queue);
      progress |= !queue.open.operations.empty();
      if (!queue.running.empty()) progress |= reap(queue);
    }
    progress |= reap_watches();
    if (route_copies_.is_busy()) progress |= route_copies_.step();

    if (progress) {
      spinner = {};
    } else {
      idle(spinner);
    }
  }
  for (auto& [timeline, watches] : std::exchange(watches_, {})) {
    for (const Watch& gate : watches) gate.done({});
  }
}

// A GPU cannot ring, and a host function would not run after a fault; so its fences are polled, at
// intervals that stay a small part of the time already waited.
void Server::idle(Spinner& spinner) {
  const auto waited = spinner.pause();
  if (waited < Spinner::patience()) return;
  const bool polls =
      !context_.is_host() &&
      (!watches_.empty() || route_copies_.is_busy() ||
       std::any_of(queues_.begin(), queues_.end(), [](auto& q) { return !q.running.empty(); }));
  bell_.sleep(polls ? Clock::now() + std::min<Clock::duration>(waited / 32, 1ms) : never);
}

bool Server::collect() {
  if (!bell_.answer()) return false;
  prefetch(deliveries_);
  // Tasks first: whatever was submitted before the task that stops the server is then taken too.
  tasks_.take(due_tasks_);
  deliveries_.take(due_deliveries_);
  moves_.take(due_moves_);
  for (Move& move : due_moves_) route_copies_.add(std::move(move));
  if (!due_deliveries_.empty() &&
      (due_deliveries_.size() == 1 || due_deliveries_.front().bytes == 0))
    OperationStore::prefetch(due_deliveries_.front().operation);
  for (const Delivery& delivery : due_deliveries_) {
    Operation* const operation = delivery.operation;
    if (delivery.queue != Delivery::gate) {
      queues_[delivery.queue].waiting.push_back(delivery);
      continue;
    }
    watch(operation->fence, [this, operation](const Failure& fault) {
      if (fault) check_context(fault);
      reporter_.finished({&operation, 1}, fault);
    });
  }
  for (const auto& task : due_tasks_) task();
  due_tasks_.clear();
  return true;
}

bool Server::issue(Queue& queue) {
  if (queue.entries >= window) return false;
  if (!queue.open.operations.empty() && !may_stay_open(queue)) close_batch(queue);
  for (std::size_t left = std::min(burst, window - queue.entries);
       left > 0 && !queue.waiting.empty();) {
    queue.open.signal = {};
    const std::size_t sharing = trace_ ? 0 : issue_copies(queue);
    const bool chained = sharing == 0 && std::min(left, queue.waiting.size()) >= chain_length &&
                         !trace_ && issue_chain(queue);
    if (sharing == 0 && !chained) issue_one(queue);
    const std::size_t entries = chained ? chain_length : 1;
    left -= entries;
    queue.entries += entries;
    queue.open.entries += entries;
    for (std::size_t taken = std::max(sharing, entries); taken > 0; --taken) {
      queue.open.operations.push_back(queue.waiting.front().operation);
      queue.waiting.pop_front();
    }
    if (sharing == 0 && may_stay_open(queue)) {
      queue.close_at = Clock::now() + linger;
      continue;
    }
    // A fence behind the next operation's wait would tie the batch to what that waits for.
    if (sharing > 0 || left == 0 || queue.waiting.size() < backlog ||
        is_awaited(*queue.open.operations.back()) || queue.waiting.front().has_waits) {
      close_batch(queue);
    }
  }
  return true;
}

/// A fence would keep the next launch from overlapping the last.
bool Server::may_stay_open(const Queue& queue) {
  const Operation& last = *queue.open.operations.back();
  if (queue.open.operations.size() >= burst || last.work != Work::compute ||
      last.fence_wanted.load(std::memory_order_relaxed))
    return false;
  if (queue.waiting.empty()) return queue.since_overlap < burst;
  return queue.waiting.front().operation->overlaps && !queue.waiting.front().has_waits;
}

void Server::close_batch(Queue& queue) {
  Batch& batch = queue.open;
  batch.fence = queue.stream->record();
  const Reporter::Operations operations(batch.operations.data(), batch.operations.size());

  flood_until_ ? reporter_.hand_over(operations, batch.fence)
               : reporter_.fenced(operations, batch.fence);
  queue.running.push_back(std::exchange(batch, {}));
}

/// Issues the next operations as one kernel, if two or more are small copies that depend on none of
/// each other, and wait for no more than the first does. Returns how many.
std::size_t Server::issue_copies(Queue& queue) {
  const std::deque<Delivery>& waiting = queue.waiting;
  if (waiting.size() < 2 || waiting.front().shared_runs == 0) return 0;
  Copies copies;
  std::size_t count = 0;
  for (std::uint64_t bytes = 0; count < waiting.size() && bytes < shared_bytes; ++count) {
    const Delivery& next = waiting[count];
    if (next.shared_runs == 0 || next.lane_gap <= count || (count > 0 && next.has_waits) ||
        copies.size() + next.shared_runs > Copies::static_capacity)
      break;
    const std::size_t listed = copies.size();
    if (next.bytes > 0) {
      copies.push_back({next.to, next.from, next.bytes});
    } else if (!next.operation->doomed.load(std::memory_order_acquire)) {
      next.operation->list_copies(copies);
    }
    for (std::size_t i = listed; i < copies.size(); ++i) bytes += copies[i].bytes;
  }
  if (count < 2 || copies.empty()) return 0;

  if (waiting.front().has_waits) make_waits(queue);
  if (const Failure failure = attempt([&] {
        copier_.copy_each(*queue.stream, {copies.data(), copies.size()});
      })) {
    check_context(failure);
    for (std::size_t i = 0; i < count; ++i) reporter_.refused(*waiting[i].operation, failure);
  }
  if (count >= flood && !flood_until_)
    flood_until_ =
        Clock::now() + std::min<std::chrono::nanoseconds>(gathering_each * count, gathering_most);
  return count;
}

/// Even a doomed operation makes its waits: later work relies on them through it.
void Server::make_waits(Queue& queue) {
  Fences& waits = queue.waiting.front().operation->waits;
  for (const backend::FencePtr& fence : waits) queue.stream->wait(fence);
  waits.clear();
}

/// Issues the next operations together, if they are launches with no fence among them.
bool Server::issue_chain(Queue& queue) {
  std::array<backend::Launch, chain_length> launches;
  for (std::size_t i = 0; i < chain_length; ++i) {
    const Operation& operation = *queue.waiting[i].operation;
    if (operation.doomed.load(std::memory_order_acquire) || !operation.waits.empty() ||
        (i + 1 < chain_length && is_awaited(operation))) {
      return false;
    }
    launches[i] = operation.launch();
    if (launches[i].function == nullptr) return false;
    queue.open.inspected |= operation.inspected;
    if (i + chain_length < queue.waiting.size())
      OperationStore::prefetch(queue.waiting[i + chain_length].operation);
  }
  return queue.stream->launch_chain(launches);
}

void Server::issue_one(Queue& queue) {
  Operation& operation = *queue.waiting.front().operation;
  const bool alone = queue.waiting.size() == 1;
  queue.open.inspected |= operation.inspected;
  queue.since_overlap = operation.overlaps ? 0 : std::min<unsigned>(queue.since_overlap, burst) + 1;
  if (!alone) OperationStore::prefetch(queue.waiting[1].operation);
  make_waits(queue);
  if (operation.doomed.load(std::memory_order_acquire)) return;
  if (trace_) trace_.push(full_name(operation));
  const Failure failure = attempt([&] {
    ++queue.signal.value;
    if (alone && queue.signal.flag != 0 && operation.issue_with(*queue.stream, queue.signal)) {
      queue.open.signal = queue.signal;
    } else {
      operation.issue(*queue.stream);
    }
  });
  if (trace_) trace_.pop();
  if (failure) {
    check_context(failure);
    reporter_.refused(operation, failure);
  }
}

bool Server::reap(Queue& queue) {
  auto& running = queue.running;
  Failure fault;
  const kernels::Signal signal = running.front().signal;
  const bool signalled =
      signal.flag != 0 && word_at(signal.flag).load(std::memory_order_acquire) >= signal.value;
  if (!signalled && !running.front().fence->poll(fault)) return false;
  auto end = std::next(running.begin());
  if (fault) {
    reporter_.lost(context_, fault);
  } else {
    end = std::partition_point(end, running.end(), [](const Batch& batch) {
      Failure later_fault;
      return batch.fence->poll(later_fault) && !later_fault;
    });
  }
  scratch_.clear();
  for (auto batch = running.begin(); batch != end; ++batch) {
    batch->fence->mark_passed();
    queue.entries -= batch->entries;
    scratch_.insert(scratch_.end(), batch->operations.begin(), batch->operations.end());
    if (batch->inspected && !fault) inspect(*batch);
  }
  if (flood_until_ && !fault) {
    reporter_.hand_over(scratch_, nullptr);
  } else {
    reporter_.finished(scratch_, fault);
  }
  running.erase(running.begin(), end);
  return true;
}

void Server::inspect(const Batch& batch) {
  for (Operation* operation : batch.operations) {
    if (!operation->inspected) continue;
    if (const Failure failure = attempt([&] { operation->inspect(); }))
      reporter_.refused(*operation, failure);
  }
}

void Server::copy(Direction direction, Selection view, Address host, Done done) {
  post([this, direction, view = std::move(view), host, done = std::move(done)] {
    backend::Stream& stream = direction == Direction::upload ? *staging_in_ : *staging_out_;
    Selection to = view;
    Selection from{{host, host + view.size()}};
    backend::Ends ends{&context_, nullptr};
    if (direction == Direction::download) {
      std::swap(to, from);
      std::swap(ends.to, ends.from);
    }
    const Failure refusal =
        attempt([&] { copier_.copy(stream, to, from, ends, copier_.plan(to, from, ends)); });
    watch(stream.record(), [this, refusal, done](const Failure& fault) {
      if (fault) reporter_.lost(context_, fault);
      done(fault ? fault : refusal);
    });
  });
}

void Server::watch(backend::FencePtr fence, Done done) {
  std::deque<Watch>& watches = watches_[fence->timeline()];
  watches.push_back({std::move(fence), std::move(done)});
}

bool Server::reap_watches() {
  bool progress = false;
  for (auto at = watches_.begin(); at != watches_.end();) {
    std::deque<Watch>& watches = at->second;
    for (Failure fault; !watches.empty() && watches.front().fence->poll(fault); fault = {}) {
      watches.front().done(fault);
      watches.pop_front();
      progress = true;
    }
    at = watches.empty() ? watches_.erase(at) : std::next(at);
  }
  return progress;
}

/// For a failure that may be another context's.
void Server::check_context(const Failure& failure) {
  if (failure->code() != Errc::device_lost) return;
  if (const Failure fault = context_.fault()) reporter_.lost(context_, fault);
}

}  // namespace peerlane::runtime
