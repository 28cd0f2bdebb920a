#include "scheduler/issuer.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "scheduler/operation_store.hpp"

namespace peerlane::scheduler {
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
constexpr auto max_gathering = 16000ns;
/// A kernel takes no more copies once it has this much, so that the first do not wait long.
constexpr std::uint64_t shared_bytes = std::uint64_t{16} << 20;

/// How long a fence waits for a launch that might overlap the one before it.
constexpr auto linger = 20us;

/// Whether somebody may be waiting for just this operation.
bool is_awaited(const Operation& operation) {
  return operation.fence_wanted.load(std::memory_order_relaxed) || operation.references() > 1;
}

}  // namespace

Issuer::Issuer(backend::Context& context, device::Copier& copier, const device::SignalFlags& flags,
               std::size_t lane_count, Reporter& reporter, Doorbell& bell)
    : context_(context),
      copier_(copier),
      reporter_(reporter),
      deliveries_(bell),
      queues_(lane_count) {
  for (std::size_t i = 0; i < lane_count; ++i) {
    queues_[i].stream = context.make_stream([&bell] { bell.ring(); });
    queues_[i].signal.flag = flags[i];
  }
}

void Issuer::submit(Operation& operation) {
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

bool Issuer::step() {
  if (flood_until_ && Clock::now() >= *flood_until_) end_flood();
  bool progress = flood_until_ || collect();
  for (Queue& queue : queues_) {
    if (!queue.waiting.empty()) progress |= issue(queue);
    if (!queue.open.operations.empty() && Clock::now() >= queue.close_at) close_batch(queue);
    progress |= !queue.open.operations.empty();
    if (!queue.running.empty()) progress |= reap(queue);
  }
  return gates_.reap() || progress;
}

bool Issuer::has_little_to_issue() {
  if (flood_until_) end_flood();
  notice_mail();
  collect();
  std::size_t count = 0;
  for (const Queue& queue : queues_) {
    for (const Delivery& delivery : queue.waiting) {
      if (++count == flood || delivery.operation->waits_on_host) return false;
    }
  }
  return true;
}

void Issuer::end_flood() {
  flood_until_.reset();
  reporter_.catch_up();
}

bool Issuer::is_busy() const noexcept {
  return !gates_.empty() || std::any_of(queues_.begin(), queues_.end(),
                                        [](const Queue& queue) { return !queue.running.empty(); });
}

void Issuer::close() {
  notice_mail();
  collect();
  gates_.give_up();
  queues_.clear();
}

bool Issuer::collect() {
  if (!std::exchange(has_mail_, false)) return false;
  deliveries_.take(due_deliveries_);
  if (!due_deliveries_.empty() &&
      (due_deliveries_.size() == 1 || due_deliveries_.front().bytes == 0))
    OperationStore::prefetch(due_deliveries_.front().operation);
  for (const Delivery& delivery : due_deliveries_) {
    Operation* const operation = delivery.operation;
    if (delivery.queue != Delivery::gate) {
      queues_[delivery.queue].waiting.push_back(delivery);
      continue;
    }
    gates_.add(operation->fence, [this, operation](const Failure& fault) {
      if (fault) check_context(fault);
      reporter_.finished({&operation, 1}, fault);
    });
  }
  if (std::exchange(must_hurry_, false)) gates_.hurry();
  return !due_deliveries_.empty();
}

bool Issuer::issue(Queue& queue) {
  if (queue.entries >= window) return false;
  if (!queue.open.operations.empty() && !may_stay_open(queue)) close_batch(queue);
  for (std::size_t left = std::min(burst, window - queue.entries);
       left > 0 && !queue.waiting.empty();) {
    queue.open.completion.signal = {};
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
bool Issuer::may_stay_open(const Queue& queue) {
  const Operation& last = *queue.open.operations.back();
  if (queue.open.operations.size() >= burst || last.work != Work::compute ||
      last.fence_wanted.load(std::memory_order_relaxed))
    return false;
  if (queue.waiting.empty()) return queue.since_overlap < burst;
  return queue.waiting.front().operation->overlaps && !queue.waiting.front().has_waits;
}

void Issuer::close_batch(Queue& queue) {
  Batch& batch = queue.open;
  const backend::FencePtr& fence = batch.completion.fence = queue.stream->record();
  const Reporter::Operations operations(batch.operations.data(), batch.operations.size());

  flood_until_ ? reporter_.hand_over(operations, fence) : reporter_.fenced(operations, fence);
  queue.running.push_back(std::exchange(batch, {}));
}

/// Issues the next operations as one kernel, if two or more are small copies that depend on none of
/// each other, and wait for no more than the first does. Returns how many.
std::size_t Issuer::issue_copies(Queue& queue) {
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
    } else if (!next.operation->is_failed.load(std::memory_order_acquire)) {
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
        Clock::now() + std::min<std::chrono::nanoseconds>(gathering_each * count, max_gathering);
  return count;
}

/// Even a failed operation makes its waits: later work relies on them through it.
void Issuer::make_waits(Queue& queue) {
  Fences& waits = queue.waiting.front().operation->waits;
  for (backend::FencePtr& fence : waits) {
    queue.stream->wait(fence);
    if (fence->is_of(context_)) queue.open.awaited.push_back(std::move(fence));
  }
  waits.clear();
}

/// Issues the next operations together, if they are launches with no fence among them.
bool Issuer::issue_chain(Queue& queue) {
  std::array<backend::Launch, chain_length> launches;
  for (std::size_t i = 0; i < chain_length; ++i) {
    const Operation& operation = *queue.waiting[i].operation;
    if (operation.is_failed.load(std::memory_order_acquire) || !operation.waits.empty() ||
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

void Issuer::issue_one(Queue& queue) {
  Operation& operation = *queue.waiting.front().operation;
  const bool alone = queue.waiting.size() == 1;
  queue.open.inspected |= operation.inspected;
  queue.since_overlap = operation.overlaps ? 0 : std::min<unsigned>(queue.since_overlap, burst) + 1;
  if (!alone) OperationStore::prefetch(queue.waiting[1].operation);
  make_waits(queue);
  if (operation.is_failed.load(std::memory_order_acquire)) return;
  if (trace_) trace_.push(full_name(operation));
  const Failure failure = attempt([&] {
    ++queue.signal.value;
    if (alone && queue.signal.flag != 0 && operation.issue_with(*queue.stream, queue.signal)) {
      queue.open.completion.signal = queue.signal;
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

bool Issuer::reap(Queue& queue) {
  auto& running = queue.running;
  Failure fault;
  if (!running.front().completion.has_come(fault)) return false;
  auto end = std::next(running.begin());
  if (fault) {
    reporter_.lost(context_, fault);
  } else {
    end = std::partition_point(end, running.end(), [](Batch& batch) {
      Failure later_fault;
      return batch.completion.has_come(later_fault) && !later_fault;
    });
  }
  scratch_.clear();
  for (auto batch = running.begin(); batch != end; ++batch) {
    batch->completion.fence->mark_passed();
    if (!fault) {
      for (const backend::FencePtr& fence : batch->awaited) fence->mark_passed();
    }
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

void Issuer::inspect(const Batch& batch) {
  for (Operation* operation : batch.operations) {
    if (!operation->inspected) continue;
    if (const Failure failure = attempt([&] { operation->inspect(); }))
      reporter_.refused(*operation, failure);
  }
}

/// For a failure that may be another context's.
void Issuer::check_context(const Failure& failure) {
  if (failure->code() != Errc::device_lost) return;
  if (const Failure fault = context_.fault()) reporter_.lost(context_, fault);
}

}  // namespace peerlane::scheduler
