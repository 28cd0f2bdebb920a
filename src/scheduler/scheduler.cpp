#include "scheduler/scheduler.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/binding.hpp"
#include "base/log.hpp"
#include "base/ownership.hpp"
#include "base/thread.hpp"

namespace peerlane::scheduler {
namespace {

constexpr std::uint64_t all_sequences = std::numeric_limits<std::uint64_t>::max();

/// An unsettled operation up to `sequence`; if it can, the one that is likely to settle last.
Operation* unsettled_up_to(Journal& journal, std::uint64_t sequence) {
  Journal::Operations& operations = journal.unsettled();
  if (operations.empty() || operations.front().sequence > sequence) return nullptr;
  return operations.back().sequence <= sequence ? &operations.back() : &operations.front();
}

Operation& operation_of(device::Command* command) { return *static_cast<Operation*>(command); }

}  // namespace

void Scheduler::Section::lock() {
  HotLocks::taken(HotLock::scheduler);
  scheduler_.mutex_.lock();
  scheduler_.section_ = this;
  now_ = {};
  if (scheduler_.has_reports_.load(std::memory_order_acquire)) scheduler_.take_reports();
}

void Scheduler::Section::unlock() noexcept {
  scheduler_.graph_.run();
  const bool cleans = extras_ || !released_.empty();
  if (cleans) ++scheduler_.cleaning_;
  scheduler_.mutex_.unlock();
  HotLocks::released(HotLock::scheduler);
  if (!cleans) return;

  if (extras_) finish_extras();
  const auto last = std::remove_if(released_.begin(), released_.end(),
                                   [](Operation* operation) { return !operation->release(); });
  if (last != released_.begin()) {
    scheduler_.store_.destroy(
        {released_.data(), static_cast<std::size_t>(last - released_.begin())});
  }
  released_.clear();
  --scheduler_.cleaning_;
}

void Scheduler::Section::finish_extras() noexcept {
  for (const auto& task : extras_->tasks) Worker::run(task);
  for (Operation* operation : extras_->woken) {
    operation->notify(scheduler_.callback_thread_);
    released_.push_back(operation);
  }
  if (!extras_->owners.empty())
    scheduler_.callback_thread_.post([dropped = std::move(extras_->owners)] {});
  extras_.reset();
}

void Scheduler::Section::release(DeviceState& device, Region& region) {
  auto owner = device.regions.release(region);
  if (!owner) return;
  const bool is_quick = std::get_deleter<detail::DroppedAnywhere>(owner) != nullptr;
  (is_quick ? extras().garbage : extras().owners).push_back(std::move(owner));
}

void Scheduler::Section::warn(std::string text) {
  defer([text = std::move(text)] { log::warning(text); });
}

Failure Scheduler::Section::refusal(const Operation& operation, const Failure& prepared) const {
  if (Failure failure = unusable(operation.device)) return failure;
  if (prepared) return prepared;
  if (Failure failure =
          scheduler_.further_refusal_ ? scheduler_.further_refusal_(operation) : nullptr)
    return failure;
  return Graph::marked_input(operation);
}

void Scheduler::Section::enter(Operation& operation, const Failure& refusal,
                               Preparation& preparation) {
  operation.sequence = ++scheduler_.sequence_;
  ++scheduler_.pending_;
  admission().entered(operation, preparation.tenant);
  for (const Access& access : operation.accesses)
    access.for_each_region([](Region& region) { ++region.uses; });
  if (refusal) {
    if (preparation.gate) release(*preparation.gate.release());
    graph().reject(operation, refusal);
  } else {
    scheduler_.journal_of(operation).admit(operation);
    graph().admit(operation, preparation.gate.release());
  }
}

void Scheduler::Section::join(Group& group, Operation& member) {
  group.members.push_back({member.sequence, &member});
  if (member.settled()) return group.take_outcome(member);
  member.group = &group;
  ++group.unsettled;
}

void Scheduler::prefetch_for(const Operation& operation) const noexcept {
  prefetch(&mutex_, &admission_ + 1);
  operation.device.prefetch_guarded();
  for (const Access& access : operation.accesses) {
    prefetch(access.region->uses);
    if (&access == &operation.accesses.front() + 3) break;
  }
}

Scheduler::~Scheduler() {
  Section section(*this);
  for (Journal* journal : journals_) {
    if (Operation* unseen = journal->take_failures(all_sequences, section.released_)) {
      section.released_.push_back(unseen);
    }
  }
}

void Scheduler::add(DeviceState& device) {
  devices_.push_back(&device);
  journals_.push_back(&device.journal);
}

Preparation Scheduler::prepare(DeviceState& device, Stream stream, Tenant* tenant) {
  Preparation preparation{{nullptr, {&store_}}, {}, tenant};
  if (!stream) return preparation;
  attempt_step(preparation, [&] {
    if (backend::FencePtr fence = device.context->record(stream))
      preparation.gate = store_.make<GateOperation>(device, std::move(fence));
  });
  return preparation;
}

Operation* Scheduler::submit(Draft<Operation> draft, Preparation preparation) {
  Operation& operation = publish(draft);
  Section section(*this);
  const Failure full =
      admission_.wait_for_room(section, operation, preparation.tenant, never, [] { return false; });
  section.enter(operation, full ? full : section.refusal(operation, preparation.failure),
                preparation);
  return &operation;
}

Operation* Scheduler::submit_steps(Draft<Operation> first, Draft<Operation> second,
                                   Preparation preparation) {
  Operation& step = *first.release();
  step.mark_seen();
  Operation& operation = publish(second);
  Section section(*this);
  const Failure full =
      admission_.wait_for_room(section, operation, preparation.tenant, never, [] { return false; });
  section.enter(step, full ? full : section.refusal(step, preparation.failure), preparation);
  section.enter(operation, full ? full : section.refusal(operation, {}), preparation);
  return &operation;
}

Failure Scheduler::admit_input(Operation& operation, std::uint64_t bytes) {
  Section section(*this);
  return admission_.admit_input(section, operation, bytes);
}

void Scheduler::end_input(Operation& operation, const Failure& failure) {
  const Section section(*this);
  operation.is_streaming = false;
  if (failure) graph_.fail(operation, failure);
}

std::optional<backend::FencePtr> Scheduler::fence_of(Operation& operation, Time deadline,
                                                     OnFailure on_failure) {
  const bool raises = on_failure == OnFailure::raise;
  while (true) {
    device::DeviceServer* server = nullptr;
    {
      const Section section(*this);
      // Once the application knows, it may refill its own memory, which must be quiet by then.
      if (raises && operation.own_mark && !operation.settled()) break;
      if (raises && operation.failure) operation.rethrow();
      if (operation.fence || operation.settled()) return operation.fence;
      // One that is driven from the host never has a fence; once it has finished, it needs none.
      if (operation.stage_reached == Stage::finished) return backend::FencePtr();
      operation.watched = true;
      if (operation.lane != nullptr && !operation.device.context->is_host()) {
        server = &(operation.role == Role::follower ? *operation.partner : operation).device.server;
      }
    }
    if (server != nullptr) server->stand_in(operation);
    if (!operation.wait_started(deadline)) return std::nullopt;
  }
  if (operation.wait(deadline)) operation.rethrow();
  return std::nullopt;
}

template <class Pick>
void Scheduler::wait_for_each(Pick pick) {
  while (true) {
    Operation* operation = nullptr;
    {
      const Section section(*this);
      operation = pick();
      if (operation == nullptr) return;
      operation->retain();
    }
    operation->wait();
    store_.release(operation);
  }
}

void Scheduler::sync(DeviceState& device) {
  std::uint64_t sequence = all_sequences;
  wait_for_each([&] {
    sequence = std::min(sequence, sequence_);
    return unsettled_up_to(device.journal, sequence);
  });
  Section section(*this);
  if (Operation* unseen = device.journal.take_failures(sequence, section.released_)) {
    section.released_.push_back(unseen);
    unseen->rethrow();
  }
  if (device.lost) raise(Errc::device_lost, "sync of {}: {}", device.label, device.lost->what());
}

void Scheduler::finish_started() {
  std::uint64_t sequence = all_sequences;
  wait_for_each([&]() -> Operation* {
    sequence = std::min(sequence, sequence_);
    for (DeviceState* device : devices_) {
      Journal::Operations& operations = device->journal.unsettled();
      const auto found = std::find_if(operations.rbegin(), operations.rend(), [&](auto& operation) {
        return operation.sequence <= sequence && operation.stage_reached != Stage::held &&
               !operation.is_external && !operation.is_streaming;
      });
      if (found != operations.rend()) return &*found;
    }
    return nullptr;
  });
  for (Spinner spinner; cleaning_ > 0 && spinner.pause() < std::chrono::milliseconds(100);) {
  }
}

void Scheduler::add_wrapped(DeviceState& device, Region& region) {
  const Section section(*this);
  device.regions.add_wrapped(region);
}

void Scheduler::drop(DeviceState& device, Region& region) {
  std::shared_ptr<const void> owner;  // Released here, after the lock: this is not a server thread.
  bool closed = false;
  {
    const Section section(*this);
    owner = device.regions.release(region);
    closed = admission_.is_closed();
  }
  if (closed) device.server.trim();
}

void Scheduler::clear_failure(DeviceState& device, const Area& area) {
  const Section section(*this);
  device.accesses.set_mark(area, {});
}

void Scheduler::check_usable(const DeviceState& device) {
  const Section section(*this);
  if (const Failure failure = section.unusable(device)) raise(failure);
}

bool Scheduler::idle() {
  const Section section(*this);
  return graph_.in_flight() == 0;
}

Stats Scheduler::stats() {
  const Section section(*this);
  Stats stats{.pending = pending_, .succeeded = succeeded_, .failed = failed_};
  for (DeviceState* device : devices_) {
    const PoolUsage usage = device->server.pool.usage();
    stats.bytes_in_use += usage.bytes_in_use;
    stats.bytes_reserved += usage.reserved_bytes;
  }
  return stats;
}

void Scheduler::wait_for_all() {
  for (Journal* journal : journals_)
    wait_for_each([&] { return unsettled_up_to(*journal, all_sequences); });
}

void Scheduler::fenced(Commands commands, const backend::FencePtr& fence) {
  // The device is at work now, so this is the time to fetch what `finished` will need.
  const Operation& last = operation_of(commands.back());
  prefetch_for(last);
  const Section section(*this);
  if (last.partner != nullptr) {
    OperationStore::prefetch(last.partner);
    prefetch_for(*last.partner);
  }
  for (device::Command* command : commands) graph_.fenced(operation_of(command), fence);
}

void Scheduler::finished(Commands commands, const Failure& failure) {
  const Section section(*this);
  for (device::Command* command : commands) {
    if (failure) graph_.fail(operation_of(command), failure);
    graph_.finished(operation_of(command));
  }
  admission_.notify();
}

void Scheduler::hand_over(Commands commands, const backend::FencePtr& fence) {
  const std::lock_guard lock(reports_mutex_);
  reports_.commands.insert(reports_.commands.end(), commands.begin(), commands.end());
  reports_.entries.push_back({reports_.commands.size(), fence});
  has_reports_.store(true, std::memory_order_release);
}

void Scheduler::take_reports() {
  {
    const std::lock_guard lock(reports_mutex_);
    std::swap(reports_, taken_);
    has_reports_.store(false, std::memory_order_relaxed);
  }
  for (std::size_t next = 0; const auto& [end, fence] : taken_.entries) {
    for (; next < end; ++next)
      fence ? graph_.fenced(operation_of(taken_.commands[next]), fence)
            : graph_.finished(operation_of(taken_.commands[next]));
  }
  taken_.commands.clear();
  taken_.entries.clear();
  graph_.run();
  admission_.notify();
}

void Scheduler::refused(device::Command& command, const Failure& failure) {
  const Section section(*this);
  graph_.fail(operation_of(&command), failure);
}

void Scheduler::lost(const backend::Context& context, const Failure& fault) {
  Section section(*this);
  for (DeviceState* device : devices_) {
    if (device->context.get() != &context || device->lost) continue;
    device->lost = fault;
    for (const auto& tell : on_lost_) callback_thread_.post([&tell, fault] { tell(fault); });
    section.warn(fmt::format("{} is lost: {}", device->label, fault->what()));
    for (Operation& operation : device->journal.unsettled()) {
      graph_.fail(operation, fault);
      const bool pushing =
          operation.lane != nullptr && operation.partner != nullptr && operation.role == Role::lead;
      if (pushing && operation.partner->device.context.get() != &context)
        graph_.sever(*operation.partner, fault);
    }
  }
}

void Scheduler::on_start(Operation& operation) {
  if (operation.is_gate) return operation.device.server.submit_gate(operation);
  if (operation.is_external) return pairer_->on_start(*section_, operation);
  Admission::started(operation);
  bool is_independent = operation.live_edges == 0;
  if (Operation* const partner = operation.partner) {
    Admission::started(*partner);
    if (!operation.is_fused) pairer_->on_start(*section_, operation);
    is_independent &= partner->live_edges == 0;
  }
  if (operation.starts == Start::in_lane)
    return operation.device.server.submit(
        operation, {operation.lane->index, operation.lane_gap, is_independent});
  const std::uint64_t range = trace_ ? trace_.start(operation.full_name()) : 0;
  operation.drive(
      [this, driven = static_cast<device::Command*>(&operation), range](const Failure& failure) {
        if (trace_) trace_.end(range);
        finished({&driven, 1}, failure);
      });
}

void Scheduler::wake(Operation& operation) {
  operation.retain();
  section_->extras().woken.push_back(&operation);
}

void Scheduler::on_fenced(Operation& operation) {
  if (operation.start()) wake(operation);
}

void Scheduler::on_aborted(Operation& operation, const Failure& cause) {
  pairer_->on_failed(*section_, operation, cause);
}

void Scheduler::on_withdrawn(Operation& operation, const Failure& cause) {
  if (operation.role != Role::alone && !operation.is_fused)
    pairer_->on_failed(*section_, operation, cause);
  admission_.notify();
}

// Memory is let go before the future settles, so that whoever waited can allocate it again.
void Scheduler::on_settled(Operation& operation) {
  DeviceState& device = operation.device;
  for (const Access& access : operation.accesses) {
    access.for_each_region([&](Region& region) { section_->release(device, region); });
  }
  if (auto payload = operation.conclude(section_->now()))
    section_->extras().garbage.push_back(std::move(payload));
  journal_of(operation).settle(operation, section_->now(), section_->released_);

  --pending_;
  ++(operation.failure ? failed_ : succeeded_);
  if (!operation.failure && !operation.is_fused &&
      (operation.role == Role::lead || operation.is_external))
    pairer_->on_succeeded(operation);
  if (operation.settle()) wake(operation);
  if (operation.is_parked_on) pairer_->on_release(operation);
  admission_.settled(operation);
  if (Group* const group = operation.group) {
    group->take_outcome(operation);
    count_settled(*group);
  }
}

void Scheduler::count_settled(Group& group) {
  if (--group.unsettled > 0) return;
  group.failure = group.has_had_members ? group.first_failure() : admission_.closure();
  if (group.settle()) wake(group);
  admission_.settled(group);
  on_retired(group);
}

void Scheduler::on_retired(Operation& operation) {
  admission_.retired(operation);
  section_->release(operation);
}

}  // namespace peerlane::scheduler
