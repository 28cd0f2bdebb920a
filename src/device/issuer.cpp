#include "device/issuer.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

namespace peerlane::device {
namespace {

using namespace std::chrono_literals;

/// The most commands of one lane in a row, before the other lanes are served.
constexpr std::size_t burst = 64;
constexpr std::size_t chain_length = backend::Stream::chain_length;
/// The driver blocks its caller once a stream holds about a thousand entries, fences included.
constexpr std::size_t window = 240;
/// With less of a backlog the server has time to fence each command, which keeps fences tight.
constexpr std::size_t backlog = 8;
/// On a lane with `max_batches`, the most commands of a batch that are each a call of the driver's.
constexpr std::size_t batch_calls = 16;

/// So many copies in one kernel are a flood. The next are given time to gather: some for each of
/// these, up to about two launches' worth.
constexpr std::size_t flood = 4;
constexpr auto gathering_each = 1500ns;
constexpr auto max_gathering = 16000ns;

/// How long a fence waits for a launch that might overlap the one before it.
constexpr auto linger = 20us;

}  // namespace

Issuer::Issuer(backend::Context& context, Copier& copier, std::size_t lane_count, std::size_t more,
               Reporter& reporter, Doorbell& bell)
    : context_(context),
      copier_(copier),
      reporter_(reporter),
      bell_(bell),
      flags_(context, lane_count + more),
      deliveries_(bell) {
  queues_.reserve(lane_count + more);
  add_lanes(lane_count, {&reporter});
}

void Issuer::add_lanes(std::size_t count, const LaneRules& rules) {
  for (; count > 0; --count) {
    Queue& queue = queues_.emplace_back();
    queue.rules = rules;
    queue.stream = context_.make_stream([&bell = bell_] { bell.ring(); });
    queue.signal.flag = flags_[queues_.size() - 1];
  }
}

void Issuer::submit(Command& command, Placement placement) {
  Delivery delivery{.command = &command,
                    .queue = static_cast<std::uint16_t>(placement.lane),
                    .lane_gap = placement.gap,
                    .has_waits = !command.waits.empty()};
  delivery.shared_runs = command.shared_runs & 0x7f;
  if (command.shared_runs == 1 && placement.is_independent) {
    const kernels::Copy copy = command.only_copy();
    delivery.to = copy.to;
    delivery.from = copy.from;
    delivery.bytes = static_cast<std::uint32_t>(copy.bytes);
  }
  deliveries_.push(delivery);
}

bool Issuer::step() {
  if (flood_until_ && Clock::now() >= *flood_until_) end_flood();
  bool progress = flood_until_ || collect();
  for (Queue& queue : std::span(queues_).first(used_queues_)) {
    if (!queue.waiting.empty()) progress |= issue(queue);
    if (!queue.open.commands.empty() && Clock::now() >= queue.close_at) close_batch(queue);
    progress |= !queue.open.commands.empty();
    if (!queue.running.empty()) progress |= reap(queue);
  }
  return gates_.reap() || progress;
}

// A report may start further commands, which come by mail.
void Issuer::issue_all() {
  for (bool has_issued = true; std::exchange(has_issued, false);) {
    if (flood_until_) end_flood();
    notice_mail();
    collect();
    for (Queue& queue : std::span(queues_).first(used_queues_)) {
      if (!queue.waiting.empty()) has_issued |= issue(queue);
      if (!queue.open.commands.empty()) close_batch(queue);
    }
  }
}

bool Issuer::has_little_to_issue() {
  if (flood_until_) end_flood();
  notice_mail();
  collect();
  std::size_t count = 0;
  for (const Queue& queue : std::span(queues_).first(used_queues_)) {
    if (!queue.has_room()) continue;
    for (const Delivery& delivery : queue.waiting) {
      if (++count == flood || delivery.command->waits_on_host) return false;
    }
  }
  return true;
}

void Issuer::drop_abandoned() {
  notice_mail();
  collect();
  for (Queue& queue : queues_) {
    if (queue.rules.max_batches == 0) continue;
    scratch_.clear();
    std::erase_if(queue.waiting, [&](const Delivery& each) {
      const bool is_abandoned = each.command->is_abandoned();
      if (is_abandoned) scratch_.push_back(each.command);
      return is_abandoned;
    });
    if (!scratch_.empty())
      queue.rules.listener->finished(scratch_,
                                     make_failure(Errc::cancelled, "its transfer is over"));
  }
}

void Issuer::end_flood() {
  flood_until_.reset();
  reporter_.catch_up();
}

bool Issuer::is_busy() const noexcept {
  return !gates_.empty() ||
         std::ranges::any_of(std::span(queues_).first(used_queues_),
                             [](const Queue& queue) { return !queue.running.empty(); });
}

void Issuer::close() {
  notice_mail();
  collect();
  gates_.give_up();
  queues_.clear();
  used_queues_ = 0;
}

bool Issuer::collect() {
  if (!std::exchange(has_mail_, false)) return false;
  deliveries_.take(due_deliveries_);
  if (!due_deliveries_.empty() &&
      (due_deliveries_.size() == 1 || due_deliveries_.front().bytes == 0))
    due_deliveries_.front().command->prefetch_whole();
  for (const Delivery& delivery : due_deliveries_) {
    Command* const command = delivery.command;
    if (delivery.queue != Delivery::gate) {
      queues_[delivery.queue].waiting.push_back(delivery);
      used_queues_ = std::max<std::size_t>(used_queues_, delivery.queue + 1);
      continue;
    }
    gates_.add(std::move(command->waits[0]), [this, command](const Failure& fault) {
      if (fault) check_context(fault);
      reporter_.finished({&command, 1}, fault);
    });
  }
  if (std::exchange(must_hurry_, false)) gates_.hurry();
  return !due_deliveries_.empty();
}

bool Issuer::issue(Queue& queue) {
  if (queue.entries >= window || !queue.has_room()) return false;
  if (!queue.open.commands.empty() && !may_stay_open(queue)) close_batch(queue);
  for (std::size_t left = std::min(burst, window - queue.entries);
       left > 0 && !queue.waiting.empty() && queue.has_room();) {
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
      queue.open.commands.push_back(queue.waiting.front().command);
      queue.waiting.pop_front();
    }
    if (sharing == 0 && may_stay_open(queue)) {
      queue.close_at = Clock::now() + linger;
      continue;
    }
    if (sharing > 0 || left == 0 || is_complete(queue)) close_batch(queue);
  }
  return true;
}

/// Whether the open batch should get its fence now.
bool Issuer::is_complete(const Queue& queue) {
  const auto& commands = queue.open.commands;
  // A fence behind the next command's wait would tie the batch to what that waits for.
  if (queue.rules.max_batches == 0)
    return queue.waiting.size() < backlog || commands.back()->is_awaited() ||
           queue.waiting.front().has_waits;
  // Here each batch is precious, so it takes what there is.
  std::uint64_t bytes = 0;
  for (const Command* command : commands) bytes += command->bytes_moved();
  return queue.waiting.empty() || commands.size() >= batch_calls ||
         bytes >= queue.rules.shared_bytes;
}

/// A fence would keep the next launch from overlapping the last.
bool Issuer::may_stay_open(const Queue& queue) {
  const Command& last = *queue.open.commands.back();
  if (queue.open.commands.size() >= burst || last.work != Work::compute ||
      last.fence_wanted.load(std::memory_order_relaxed))
    return false;
  if (queue.waiting.empty()) return queue.since_overlap < burst;
  return queue.waiting.front().command->overlaps && !queue.waiting.front().has_waits;
}

void Issuer::close_batch(Queue& queue) {
  Batch& batch = queue.open;
  const backend::FencePtr& fence = batch.completion.fence = queue.stream->record();
  LaneListener& listener = *queue.rules.listener;
  const LaneListener::Commands commands(batch.commands.data(), batch.commands.size());
  flood_until_ ? listener.hand_over(commands, fence) : listener.fenced(commands, fence);
  queue.running.push_back(std::exchange(batch, {}));
}

/// Issues the next commands as one kernel, if two or more are small copies that depend on none of
/// each other, and wait for no more than the first does. Returns how many.
std::size_t Issuer::issue_copies(Queue& queue) {
  const std::deque<Delivery>& waiting = queue.waiting;
  if (waiting.size() < 2 || waiting.front().shared_runs == 0) return 0;
  Copies copies;
  std::size_t count = 0;
  for (std::uint64_t bytes = 0; count < waiting.size() && bytes < queue.rules.shared_bytes;
       ++count) {
    const Delivery& next = waiting[count];
    if (next.shared_runs == 0 || next.lane_gap <= count || (count > 0 && next.has_waits) ||
        copies.size() + next.shared_runs > Copies::static_capacity)
      break;
    const std::size_t listed = copies.size();
    if (next.bytes > 0) {
      copies.push_back({next.to, next.from, next.bytes});
    } else if (!next.command->is_failed.load(std::memory_order_acquire)) {
      next.command->list_copies(copies);
    }
    for (std::size_t i = listed; i < copies.size(); ++i) bytes += copies[i].bytes;
  }
  if (count < 2 || copies.empty()) return 0;

  if (waiting.front().has_waits) make_waits(queue);
  if (const Failure failure = attempt([&] {
        copier_.copy_each(*queue.stream, {copies.data(), copies.size()});
      })) {
    check_context(failure);
    for (std::size_t i = 0; i < count; ++i)
      queue.rules.listener->refused(*waiting[i].command, failure);
  }
  // On a lane with `max_batches`, copies gather anyway.
  if (count >= flood && !flood_until_ && queue.rules.max_batches == 0)
    flood_until_ =
        Clock::now() + std::min<std::chrono::nanoseconds>(gathering_each * count, max_gathering);
  return count;
}

/// Even a failed command makes its waits: later work relies on them through it.
void Issuer::make_waits(Queue& queue) {
  Fences& waits = queue.waiting.front().command->waits;
  for (backend::FencePtr& fence : waits) {
    queue.stream->wait(fence);
    if (fence->is_of(context_)) queue.open.awaited.push_back(std::move(fence));
  }
  waits.clear();
}

/// Issues the next commands together, if they are launches with no fence among them.
bool Issuer::issue_chain(Queue& queue) {
  std::array<backend::Launch, chain_length> launches;
  for (std::size_t i = 0; i < chain_length; ++i) {
    const Command& command = *queue.waiting[i].command;
    if (command.is_failed.load(std::memory_order_acquire) || !command.waits.empty() ||
        (i + 1 < chain_length && command.is_awaited())) {
      return false;
    }
    launches[i] = command.launch();
    if (launches[i].function == nullptr) return false;
    queue.open.inspected |= command.inspected;
    if (i + chain_length < queue.waiting.size())
      queue.waiting[i + chain_length].command->prefetch_whole();
  }
  return queue.stream->launch_chain(launches);
}

void Issuer::issue_one(Queue& queue) {
  Command& command = *queue.waiting.front().command;
  const bool alone = queue.waiting.size() == 1;
  queue.open.inspected |= command.inspected;
  queue.since_overlap = command.overlaps ? 0 : std::min<unsigned>(queue.since_overlap, burst) + 1;
  if (!alone) queue.waiting[1].command->prefetch_whole();
  make_waits(queue);
  if (command.is_failed.load(std::memory_order_acquire)) return;
  if (trace_) trace_.push(command.full_name());
  const Failure failure = attempt([&] {
    ++queue.signal.value;
    if (alone && queue.signal.flag != 0 && command.issue_with(*queue.stream, queue.signal)) {
      queue.open.completion.signal = queue.signal;
    } else {
      command.issue(*queue.stream);
    }
  });
  if (trace_) trace_.pop();
  if (failure) {
    check_context(failure);
    queue.rules.listener->refused(command, failure);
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
    scratch_.insert(scratch_.end(), batch->commands.begin(), batch->commands.end());
    if (batch->inspected && !fault) inspect(*batch);
  }
  if (flood_until_ && !fault) {
    queue.rules.listener->hand_over(scratch_, nullptr);
  } else {
    queue.rules.listener->finished(scratch_, fault);
  }
  running.erase(running.begin(), end);
  return true;
}

void Issuer::inspect(const Batch& batch) {
  for (Command* command : batch.commands) {
    if (!command->inspected) continue;
    if (const Failure failure = attempt([&] { command->inspect(); }))
      reporter_.refused(*command, failure);
  }
}

/// For a failure that may be another context's.
void Issuer::check_context(const Failure& failure) {
  if (failure->code() != Errc::device_lost) return;
  if (const Failure fault = context_.fault()) reporter_.lost(context_, fault);
}

}  // namespace peerlane::device
