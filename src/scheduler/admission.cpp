// The scheduler's way in: limits, refusals and pairing.
#include "scheduler/scheduler.hpp"
#include "transfer/peer/peers.hpp"

#include <utility>

namespace peerlane::scheduler {
namespace {

/// Hands a draft over: one reference for the graph, and one for the caller's future.
template <class Kind>
Kind& publish(Draft<Kind>& draft) {
  draft->share();
  return *draft.release();
}

/// On one device, it is the search for a cycle that finds this of scattered views.
bool shares_bytes(const TransferOperation& send, const TransferOperation& receive) {
  if (!send.view.pattern && !receive.view.pattern)
    return send.view.range.overlaps(receive.view.range);
  return &send.device != &receive.device && !send.accesses.empty() && !receive.accesses.empty() &&
         overlap(send.accesses[0].area(), receive.accesses[0].area());
}

}  // namespace

Scheduler::QueueLimit Scheduler::limit_reached(const Operation& operation) const {
  if (const Tenant* const tenant = Tenant::current;
      tenant != nullptr && tenant->unsettled >= tenant->max_operations)
    return {"client_pending_operations", tenant->max_operations, tenant};
  if (unretired_ >= limits_.pending_operations)
    return {"pending_operations", limits_.pending_operations};
  if (graph_.edges() > limits_.pending_conflicts)
    return {"pending_conflicts", limits_.pending_conflicts};
  return operation.taken_bytes > 0 ? write_limit_reached(operation.taken_bytes) : QueueLimit{};
}

Scheduler::QueueLimit Scheduler::write_limit_reached(std::uint64_t bytes) const {
  if (const Tenant* const tenant = Tenant::current;
      tenant != nullptr && tenant->taken_bytes > 0 &&
      tenant->taken_bytes + bytes > tenant->max_write_bytes)
    return {"client_write_bytes", tenant->max_write_bytes, tenant};
  if (taken_bytes_ > 0 && taken_bytes_ + bytes > limits_.pending_write_bytes)
    return {"pending_write_bytes", limits_.pending_write_bytes};
  return {};
}

Failure Scheduler::wait_for_drain(Section& section, Time deadline, const QueueLimit& limit) {
  const Tenant* const own = limit.owner;  // Others' work frees nothing of a tenant's own limit.
  const std::uint64_t running = own != nullptr ? own->running : graph_.in_flight();
  if ((running == 0 && !peers_.is_draining()) || Clock::now() >= deadline) {
    return make_failure(Errc::resource_limit,
                        "{} operations are pending and not draining, and limits.{} is {}; post "
                        "the partners that pending() shows, or raise it",
                        own != nullptr ? own->unsettled : unretired_, limit.name, limit.value);
  }
  ++waiting_for_room_;
  // Nothing rings when a peer answers that it has no partner.
  const Clock::duration look_again =
      running > 0 ? std::chrono::hours(1) : Clock::duration(std::chrono::milliseconds(1));
  room_.wait_until(section, std::min(deadline, Clock::now() + look_again));
  --waiting_for_room_;
  return {};
}

Failure Scheduler::closure() const {
  return closed_ ? make_failure(Errc::shutting_down, "the runtime has been closed; make a new one")
                 : nullptr;
}

Failure Scheduler::refusal(const Operation& operation, const Failure& prepared) const {
  if (Failure failure = unusable(operation.device)) return failure;
  return prepared ? prepared : Graph::marked_input(operation);
}

void Scheduler::enter(Operation& operation, const Failure& refusal, Draft<Operation> gate) {
  operation.sequence = ++sequence_;
  ++unretired_;
  ++stats_.pending;
  taken_bytes_ += operation.taken_bytes;
  // Of a call's operations, the one that it has a future of.
  if (Tenant* const tenant = Tenant::current; tenant != nullptr && operation.references() > 1) {
    operation.tenant = tenant;
    operation.tag = tenant->tag;
    ++tenant->entered;
    ++tenant->unsettled;
    tenant->taken_bytes += operation.taken_bytes;
  }
  for (const Access& access : operation.accesses)
    access.for_each_region([](Region& region) { ++region.uses; });
  if (refusal) {
    if (gate) section_->released.push_back(gate.release());
    graph_.reject(operation, refusal);
  } else {
    journal_of(operation).admit(operation);
    graph_.admit(operation, gate.release());
  }
}

Operation* Scheduler::submit(Draft<Operation> draft, Preparation preparation) {
  Operation& operation = publish(draft);
  Section section(*this);
  Failure failure = wait_for_room(section, operation, never, [] { return false; });
  if (!failure) failure = refusal(operation, preparation.failure);
  enter(operation, failure, std::move(preparation.gate));
  return &operation;
}

Failure Scheduler::admit_input(Operation& operation, std::uint64_t bytes) {
  Section section(*this);
  while (!operation.failure && !closed_ && operation.stage_reached == Stage::held) {
    if (const QueueLimit limit = write_limit_reached(bytes); limit.name != nullptr) {
      if (Failure stuck = wait_for_drain(section, never, limit)) return stuck;
      continue;
    }
    operation.taken_bytes += bytes;
    taken_bytes_ += bytes;
    if (operation.tenant != nullptr) operation.tenant->taken_bytes += bytes;
    break;
  }
  return operation.failure ? operation.failure : closure();
}

void Scheduler::end_input(Operation& operation, const Failure& failure) {
  const Section section(*this);
  operation.is_streaming = false;
  if (failure) graph_.fail(operation, failure);
}

Operation* Scheduler::submit_steps(Draft<Operation> first, Draft<Operation> second,
                                   Preparation preparation) {
  Operation& step = *first.release();
  step.mark_seen();
  Operation& operation = publish(second);
  Section section(*this);
  const Failure full = wait_for_room(section, operation, never, [] { return false; });
  enter(step, full ? full : refusal(step, preparation.failure), std::move(preparation.gate));
  enter(operation, full ? full : refusal(operation, {}), {nullptr, {&store_}});
  return &operation;
}

Operation* Scheduler::submit_half(Draft<TransferOperation> draft, Preparation preparation) {
  prefetch_for(*draft);
  if (draft->side == Side::send) draft->device.server.prefetch_mailbox();
  Section section(*this);
  transfer::Matcher& matcher = coordinator_.matcher(draft->space);
  Failure failure =
      wait_for_room(section, *draft, draft->deadline, [&] { return matcher.is_awaited(*draft); });
  const auto [waiting, failed_turn] = closed_ ? transfer::Matcher::Match{} : matcher.offer(*draft);
  TransferOperation& half = publish(draft);
  auto* const partner = static_cast<TransferOperation*>(waiting);

  if (!failure) failure = refusal(half, preparation.failure);
  if (!failure && failed_turn) failure = transfer::late_partner(failed_turn, half.id);
  if (!failure && partner != nullptr) failure = plan(half, *partner);
  enter(half, failure, std::move(preparation.gate));
  if (partner != nullptr) failure ? graph_.fail(*partner, failure) : graph_.pair(half, *partner);
  set_alarm(half);
  return &half;
}

Operation* Scheduler::submit_pair(Draft<TransferOperation> send_draft,
                                  Draft<TransferOperation> receive_draft, Preparation preparation) {
  prefetch_for(*send_draft);
  prefetch_for(*receive_draft);
  TransferOperation& send = *send_draft.release();
  TransferOperation& receive = publish(receive_draft);
  send.of_copy = receive.of_copy = true;
  send.face = &receive;

  Section section(*this);
  Failure failure = wait_for_room(section, send, send.deadline, [] { return false; });
  if (!failure) failure = unusable(receive.device);
  if (!failure) failure = refusal(send, preparation.failure);
  if (!failure) failure = plan(send, receive);
  enter(send, failure, std::move(preparation.gate));
  enter(receive, failure, {nullptr, {&store_}});
  if (!failure) graph_.pair(receive, send);
  set_alarm(receive);
  return &receive;
}

Failure Scheduler::plan(TransferOperation& one, TransferOperation& other) {
  TransferOperation& send = one.side == Side::send ? one : other;
  TransferOperation& receive = one.side == Side::send ? other : one;
  auto verdict = coordinator_.judge(send, receive, shares_bytes(send, receive));
  if (verdict.refusal) return std::move(verdict.refusal);
  if (Failure refusal = send.plan(receive, verdict.choice)) return refusal;
  if (send.without_kernels != nullptr && !send.device.lacked_kernels[receive.device_index]) {
    send.device.lacked_kernels[receive.device_index] = true;
    section_->extras().warnings.push_back(
        fmt::format("scattered views from {} to {} move by the driver's copies, which is slow: {}",
                    send.device.label, receive.device.label, send.without_kernels));
  }
  if (receive.references() > 1) send.fence_wanted = true;
  if (verdict.new_fallback) {
    section_->extras().warnings.push_back(
        fmt::format("transfers from {} to {} are staged through the host: {}", send.device.label,
                    receive.device.label, verdict.choice.reason));
  }
  return {};
}

void Scheduler::set_alarm(TransferOperation& half) {
  graph_.run();  // Most that have their partner start at once, and need none.
  if ((half.stage_reached != Stage::held && !half.is_remote) || half.failure) return;
  arm(half);
}

void Scheduler::arm(TransferOperation& half) {
  coordinator_.alarms().set(half);
  if (half.alarm < next_look_) {
    next_look_ = half.alarm;
    alarm_bell_.ring();
  }
}

}  // namespace peerlane::scheduler
