// The scheduler's side of exchanges with peers.
#include "runtime/scheduler.hpp"
#include "transfer/peers/peers.hpp"

namespace peerlane::runtime {

Operation* Scheduler::submit_remote(Draft<RemoteOperation> draft, Preparation preparation) {
  RemoteOperation* const operation = admit_remote(std::move(draft), std::move(preparation));
  peers_.help(*operation->exchange);
  return operation;
}

RemoteOperation* Scheduler::admit_remote(Draft<RemoteOperation> draft, Preparation preparation) {
  const transfer::ExchangePtr exchange = draft->exchange;
  Section section(*this);
  Failure failure =
      wait_for_room(section, *draft, draft->deadline, [&] { return peers_.is_awaited(*exchange); });
  exchange->only_if_awaited = failure && failure->code() == Errc::resource_limit &&
                              draft->side == Side::send && !draft->is_message &&
                              peers_.is_connected(exchange->peer);
  if (exchange->only_if_awaited) failure = nullptr;
  if (!failure) failure = draft->is_message ? closure() : refusal(*draft, preparation.failure);
  if (!closed_) {
    exchange->owner = draft.get();
    peers_.offer(exchange, failure);
    draft->retain();
  }
  draft->retain();
  RemoteOperation& operation = *draft.release();
  enter(operation, failure, std::move(preparation.gate));
  set_alarm(operation);
  if (!closed_ && (failure || operation.stage_reached == Stage::held)) peers_.announce(*exchange);
  return &operation;
}

// One that is still held has not been made ready, so it can only have failed.
void Scheduler::end_remote(std::span<const transfer::ExchangePtr> ended) {
  Section section(*this);
  for (const transfer::ExchangePtr& exchange : ended) {
    if (&exchange != &ended.back())
      OperationStore::prefetch(static_cast<RemoteOperation*>((&exchange)[1]->owner));
    auto& operation = *static_cast<RemoteOperation*>(exchange->owner);
    coordinator_.alarms().clear(operation);
    if (exchange->outcome && !operation.failure) graph_.fail(operation, exchange->outcome);
    if (operation.stage_reached != Stage::held) {
      if (trace_) trace_.end(operation.trace_range);
      graph_.finished(operation);
    }
    section.released.push_back(&operation);
    graph_.run();
  }
  if (waiting_for_room_ > 0) room_.notify_all();
}

void Scheduler::on_aborted(Operation& operation, const Failure& cause) {
  RemoteOperation& half = *operation.remote();
  coordinator_.alarms().clear(half);
  peers_.abort(*half.exchange, cause);
}

}  // namespace peerlane::runtime
