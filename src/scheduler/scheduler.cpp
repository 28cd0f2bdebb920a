#include "scheduler/scheduler.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/binding.hpp"
#include "base/log.hpp"
#include "base/thread.hpp"
#include "scheduler/pending.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::scheduler {
namespace {

constexpr std::uint64_t all_sequences = std::numeric_limits<std::uint64_t>::max();

/// An unsettled operation up to `sequence`; if it can, the one that is likely to settle last.
Operation* unsettled_up_to(Journal& journal, std::uint64_t sequence) {
  Journal::Operations& operations = journal.unsettled();
  if (operations.empty() || operations.front().sequence > sequence) return nullptr;
  return operations.back().sequence <= sequence ? &operations.back() : &operations.front();
}

void count_as_running(Operation* operation) {
  if (operation == nullptr || operation->tenant == nullptr) return;
  operation->runs_for_tenant = true;
  ++operation->tenant->running;
}

void tell_tenant(Operation& settled) {
  Tenant& tenant = *settled.tenant;
  --tenant.unsettled;
  tenant.running -= settled.runs_for_tenant ? 1 : 0;
  tenant.taken_bytes -= settled.taken_bytes;
  tenant.settled(settled, settled.tag);
}

}  // namespace

void Scheduler::Section::lock() {
  scheduler_.mutex_.lock();
  scheduler_.section_ = this;
  now_ = {};
  if (scheduler_.has_reports_.load(std::memory_order_acquire)) scheduler_.take_reports();
}

void Scheduler::Section::unlock() noexcept {
  scheduler_.graph_.run();
  const bool cleans = extras_ || !released.empty();
  if (cleans) ++scheduler_.cleaning_;
  scheduler_.mutex_.unlock();
  if (!cleans) return;

  if (extras_) finish_extras();
  const auto last = std::remove_if(released.begin(), released.end(),
                                   [](Operation* operation) { return !operation->release(); });
  if (last != released.begin()) {
    scheduler_.store_.destroy({released.data(), static_cast<std::size_t>(last - released.begin())});
  }
  released.clear();
  --scheduler_.cleaning_;
}

void Scheduler::Section::finish_extras() noexcept {
  for (const std::string& warning : extras_->warnings) log::warning(warning);
  for (Operation* operation : extras_->woken) {
    operation->notify(scheduler_.callback_thread_);
    released.push_back(operation);
  }
  if (!extras_->owners.empty())
    scheduler_.callback_thread_.post([dropped = std::move(extras_->owners)] {});
  extras_.reset();
}

/// What a section for this operation will touch, and a server or a caller touched last.
void Scheduler::prefetch_for(const Operation& operation) const noexcept {
  prefetch(&mutex_, &stats_ + 1);
  operation.device.prefetch_guarded();
  for (const Access& access : operation.accesses) {
    prefetch(access.region->uses);
    if (&access == &operation.accesses.front() + 3) break;
  }
}

Scheduler::Scheduler(const Devices& devices, transfer::RouteTable routes, transfer::Peers& peers,
                     const Limits& limits, OperationStore& store, Worker& callback_thread)
    : devices_(devices),
      peers_(peers),
      limits_(limits),
      store_(store),
      callback_thread_(callback_thread),
      coordinator_(std::move(routes), limits.failed_turns),
      watchdog_(start_thread("pl-deadlines", [this] { watch_deadlines(); })) {
  peers.report_to([this](auto ended) { end_remote(ended); });
}

Scheduler::~Scheduler() {
  stop_watching();
  Section section(*this);
  for (Journal* journal : journals()) {
    if (Operation* unseen = journal->take_failures(all_sequences, section.released)) {
      section.released.push_back(unseen);
    }
  }
}

std::vector<Journal*> Scheduler::journals() {
  std::vector<Journal*> all{&messages_};
  for (const auto& device : devices_) all.push_back(&device->journal);
  return all;
}

void Scheduler::drain(const Failure& cause) {
  const Section section(*this);
  draining_ = cause;
  room_.notify_all();
}

void Scheduler::forget(std::uint64_t id, std::uint64_t space) {
  const Section section(*this);
  coordinator_.matcher(space).forget(id);
}

void Scheduler::end_space(std::uint64_t space) {
  const Section section(*this);
  coordinator_.end_space(space);
}

std::optional<backend::FencePtr> Scheduler::fence_of(Operation& operation, Time deadline) {
  while (true) {
    Server* server = nullptr;
    {
      const Section section(*this);
      // Once the application knows, it may refill its own memory, which must be quiet by then.
      if (operation.own_mark && !operation.settled()) break;
      if (operation.failure) operation.rethrow();
      if (operation.fence || operation.settled()) return operation.fence;
      // A staged move never has a fence; once it has finished, it needs none.
      if (operation.stage_reached == Stage::finished) return backend::FencePtr();
      operation.watched = true;
      if (operation.lane != nullptr && !operation.device.context->is_host()) {
        const bool leads = operation.partner == nullptr || operation.half()->side == Side::send;
        server = &(leads ? operation : *operation.partner).device.server;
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
  if (Operation* unseen = device.journal.take_failures(sequence, section.released)) {
    section.released.push_back(unseen);
    unseen->rethrow();
  }
  if (device.lost) raise(Errc::device_lost, "sync of {}: {}", device.label, device.lost->what());
}

void Scheduler::finish_started() {
  std::uint64_t sequence = all_sequences;
  wait_for_each([&]() -> Operation* {
    sequence = std::min(sequence, sequence_);
    for (const auto& device : devices_) {
      Journal::Operations& operations = device->journal.unsettled();
      const auto found = std::find_if(operations.rbegin(), operations.rend(), [&](auto& operation) {
        return operation.sequence <= sequence && operation.stage_reached != Stage::held &&
               !operation.is_remote && !operation.is_streaming;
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
    closed = closed_;
  }
  if (closed) device.trim();
}

void Scheduler::clear_failure(DeviceState& device, const Area& area) {
  const Section section(*this);
  device.accesses.set_mark(area, {});
}

void Scheduler::check_usable(const DeviceState& device) {
  const Section section(*this);
  if (const Failure failure = unusable(device)) raise(failure);
}

bool Scheduler::idle() {
  const Section section(*this);
  return graph_.in_flight() == 0;
}

std::vector<Pending> Scheduler::pending(std::size_t max) {
  const Section section(*this);
  return list_pending(journals(), peers_, max);
}

Stats Scheduler::stats() {
  const Section section(*this);
  Stats stats = stats_;
  stats.failed_turns = coordinator_.failed_turns();
  peers_.add_to(stats);
  for (const auto& device : devices_) {
    const PoolUsage usage = device->pool.usage();
    stats.bytes_in_use += usage.bytes_in_use;
    stats.bytes_reserved += usage.reserved_bytes;
  }
  return stats;
}

void Scheduler::close() {
  {
    const Section section(*this);
    closed_ = true;
    room_.notify_all();
    stop_all_unpaired();
  }
  for (Journal* journal : journals())
    wait_for_each([&] { return unsettled_up_to(*journal, all_sequences); });
  stop_watching();
}

void Scheduler::fenced(Operations operations, const backend::FencePtr& fence) {
  // The device is at work now, so this is the time to fetch what `finished` will need.
  const Operation& last = *operations.back();
  prefetch_for(last);
  const Section section(*this);
  if (last.partner != nullptr) {
    OperationStore::prefetch(last.partner);
    prefetch_for(*last.partner);
  }
  for (Operation* operation : operations) graph_.fenced(*operation, fence);
}

void Scheduler::finished(Operations operations, const Failure& failure) {
  const Section section(*this);
  for (Operation* operation : operations) {
    if (failure) graph_.fail(*operation, failure);
    graph_.finished(*operation);
  }
  if (waiting_for_room_ > 0) room_.notify_all();
}

void Scheduler::hand_over(Operations operations, backend::FencePtr fence) {
  const std::lock_guard lock(reports_mutex_);
  reports_.operations.insert(reports_.operations.end(), operations.begin(), operations.end());
  reports_.entries.push_back({reports_.operations.size(), std::move(fence)});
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
      fence ? graph_.fenced(*taken_.operations[next], fence)
            : graph_.finished(*taken_.operations[next]);
  }
  taken_.operations.clear();
  taken_.entries.clear();
  graph_.run();
  if (waiting_for_room_ > 0) room_.notify_all();
}

void Scheduler::refused(Operation& operation, const Failure& failure) {
  const Section section(*this);
  graph_.fail(operation, failure);
}

void Scheduler::lost(const backend::Context& context, const Failure& fault) {
  Section section(*this);
  for (const auto& device : devices_) {
    if (device->context.get() != &context || device->lost) continue;
    device->lost = fault;
    if (on_lost_) callback_thread_.post([this, fault] { on_lost_(fault); });
    section.extras().warnings.push_back(
        fmt::format("{} is lost: {}", device->label, fault->what()));
    for (Operation& operation : device->journal.unsettled()) {
      graph_.fail(operation, fault);
      const bool pushing = operation.lane != nullptr && operation.partner != nullptr &&
                           operation.half()->side == Side::send;
      if (pushing && operation.partner->device.context.get() != &context)
        graph_.sever(*operation.partner, fault);
    }
  }
}

void Scheduler::on_start(Operation& operation) {
  if (RemoteOperation* const remote = operation.remote()) {
    if (trace_) remote->trace_range = trace_.start(full_name(operation));
    return peers_.ready(*remote->peer_transfer);
  }
  count_as_running(&operation);
  if (transfer::Half* const send = operation.half()) {
    count_as_running(operation.partner);
    coordinator_.alarms().clear(*send);
    coordinator_.alarms().clear(*operation.partner->half());
  }
  if (operation.staged) {
    const std::uint64_t range = trace_ ? trace_.start(full_name(operation)) : 0;
    operation.stage([this, moved = &operation, range](const Failure& failure) {
      if (trace_) trace_.end(range);
      finished({&moved, 1}, failure);
    });
  } else {
    operation.device.server.submit(operation);
  }
}

void Scheduler::wake(Operation& operation) {
  operation.retain();
  section_->extras().woken.push_back(&operation);
}

void Scheduler::on_fenced(Operation& operation) {
  if (operation.start()) wake(operation);
}

void Scheduler::on_withdrawn(Operation& operation, const Failure& cause) {
  if (transfer::Half* const half = operation.half()) coordinator_.withdraw(*half, cause);
  if (waiting_for_room_ > 0) room_.notify_all();
}

// Memory is let go before the future settles, so that whoever waited can allocate it again.
void Scheduler::on_settled(Operation& operation) {
  DeviceState& device = operation.device;
  for (const Access& access : operation.accesses) {
    access.for_each_region([&](Region& region) {
      auto owner = device.regions.release(region);
      if (!owner) return;
      Section::Extras& extras = section_->extras();
      const bool is_quick = std::get_deleter<detail::DroppedAnywhere>(owner) != nullptr;
      (is_quick ? extras.garbage : extras.owners).push_back(std::move(owner));
    });
  }
  if (auto payload = operation.conclude(section_->now()))
    section_->extras().garbage.push_back(std::move(payload));
  journal_of(operation).settle(operation, section_->released);

  taken_bytes_ -= operation.taken_bytes;
  --stats_.pending;
  ++(operation.failure ? stats_.failed : stats_.succeeded);
  if (const auto* half = operation.half();
      half != nullptr && half->side == Side::send && !operation.failure) {
    (operation.staged ? stats_.staged_bytes : stats_.direct_bytes) += half->view.size();
  }
  if (const RemoteOperation* const half = operation.remote(); half != nullptr && !half->failure) {
    const Route route = half->choice.route;
    (route == Route::ipc   ? stats_.ipc_bytes
     : route == Route::ucx ? stats_.ucx_bytes
                           : stats_.tcp_bytes) += half->view.size();
  }
  if (operation.settle()) wake(operation);
  if (operation.tenant != nullptr) tell_tenant(operation);
}

void Scheduler::on_retired(Operation& operation) {
  if (!operation.is_gate) --unretired_;
  section_->released.push_back(&operation);
}

}  // namespace peerlane::scheduler
