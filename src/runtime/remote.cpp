// The scheduler's side of exchanges with peers.
#include "runtime/scheduler.hpp"
#include "transfer/peers/peers.hpp"

namespace peerlane::runtime {

Operation* Scheduler::submit_remote(Draft<RemoteOperation> draft, Preparation preparation) {
  const transfer::ExchangePtr exchange = draft->exchange;
  Section section(*this);
  Failure failure =
      wait_for_room(section, *draft, draft->deadline, [&] { return peers_.is_awaited(*exchange); });
  exchange->only_if_awaited = failure && draft->side == Side::send && !draft->is_message &&
                              peers_.is_connected(exchange->peer);
  if (exchange->only_if_awaited) failure = nullptr;
  if (!failure) failure = draft->is_message ? closure() : refusal(*draft, preparation.failure);
  if (!closed_) {
    exchange->on_end = [this, operation = draft.get()](const Failure& outcome) {
      end_remote(*operation, outcome);
    };
    peers_.offer(exchange, failure);
    draft->retain();
  }
  draft->retain();
  RemoteOperation& operation = *draft.release();
  enter(operation, failure, std::move(preparation.gate));
  set_alarm(operation);
  return &operation;
}

// One that is still held has not been made ready, so it can only have failed.
void Scheduler::end_remote(RemoteOperation& operation, const Failure& failure) {
  Section section(*this);
  coordinator_.alarms().clear(operation);
  if (failure && !operation.failure) graph_.fail(operation, failure);
  if (operation.stage_reached != Stage::held) {
    if (trace_) trace_.end(operation.trace_range);
    graph_.finished(operation);
  }
  section.released.push_back(&operation);
  if (waiting_for_room_ > 0) room_.notify_all();
}

void Scheduler::on_aborted(Operation& operation, const Failure& cause) {
  RemoteOperation& half = *operation.remote();
  coordinator_.alarms().clear(half);
  peers_.abort(*half.exchange, cause);
}

}  // namespace peerlane::runtime
