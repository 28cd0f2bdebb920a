// The scheduler's side of transfers with peers.
#include "scheduler/scheduler.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::scheduler {

Operation* Scheduler::submit_remote(Draft<RemoteOperation> draft, Preparation preparation) {
  RemoteOperation* const operation = admit_remote(std::move(draft), std::move(preparation));
  peers_.help(*operation->peer_transfer);
  return operation;
}

RemoteOperation* Scheduler::admit_remote(Draft<RemoteOperation> draft, Preparation preparation) {
  const transfer::PeerTransferPtr peer_transfer = draft->peer_transfer;
  Section section(*this);
  Failure failure = wait_for_room(section, *draft, draft->deadline,
                                  [&] { return peers_.is_awaited(*peer_transfer); });
  peer_transfer->only_if_awaited = failure && failure->code() == Errc::resource_limit &&
                                   draft->side == Side::send && !draft->is_message &&
                                   peers_.is_connected(peer_transfer->peer);
  if (peer_transfer->only_if_awaited) failure = nullptr;
  if (!failure) failure = draft->is_message ? closure() : refusal(*draft, preparation.failure);
  if (!closed_) {
    peer_transfer->owner = draft.get();
    peers_.offer(peer_transfer, failure);
    draft->retain();
  }
  draft->retain();
  RemoteOperation& operation = *draft.release();
  enter(operation, failure, std::move(preparation.gate));
  set_alarm(operation);
  if (!closed_ && (failure || operation.stage_reached == Stage::held))
    peers_.announce(*peer_transfer);
  return &operation;
}

// One that is still held has not been made ready, so it can only have failed.
void Scheduler::end_remote(std::span<const transfer::PeerTransferPtr> ended) {
  Section section(*this);
  for (const transfer::PeerTransferPtr& peer_transfer : ended) {
    if (&peer_transfer != &ended.back())
      OperationStore::prefetch(static_cast<RemoteOperation*>((&peer_transfer)[1]->owner));
    auto& operation = *static_cast<RemoteOperation*>(peer_transfer->owner);
    coordinator_.alarms().clear(operation);
    if (peer_transfer->outcome && !operation.failure)
      graph_.fail(operation, peer_transfer->outcome);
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
  peers_.abort(*half.peer_transfer, cause);
}

}  // namespace peerlane::scheduler
