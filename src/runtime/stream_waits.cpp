#include "runtime/stream_waits.hpp"

#include "runtime/peer_operation.hpp"

namespace peerlane::runtime {

bool StreamWaits::enqueue(Operation& operation, Stream stream, Time deadline,
                          const device::Done& before_release) {
  backend::Context& context = *operation.device.context;
  TransferOperation* const half = TransferOperation::of(operation);
  if (half != nullptr && !context.is_host() && !operation.is_message && !operation.settled()) {
    context.check(stream);
    peers_.start_poller();
    if (!await_unissued(*half, deadline)) return false;
    if (prepare_to_park(*half)) return park(*half, stream, before_release), true;
  }
  if (!operation.settled()) {
    context.check(stream);
    // On `host` the wait for a fence is the caller's own.
    const auto fence = context.is_host()
                           ? std::nullopt
                           : scheduler_.fence_of(operation, deadline, Scheduler::OnFailure::wait);
    if (fence && *fence) context.order(stream, **fence);
    if (!fence && !operation.wait(deadline)) return false;
  }
  if (before_release && operation.settled() && operation.failure) before_release(operation.failure);
  return true;
}

// What is issued after the waiter may lie behind it. So the transfers that `half` waits for take
// steps, and all else must be issued first.
bool StreamWaits::await_unissued(TransferOperation& half, Time deadline) {
  std::vector<Operation*> unissued;
  std::vector<TransferOperation*> marked;
  {
    const Scheduler::Section section(scheduler_);
    const auto visit = [&](Operation& each) {
      if (each.stage_reached != scheduler::Stage::held || each.failure) return;
      TransferOperation* const transfer = TransferOperation::of(each);
      if (transfer != nullptr && std::exchange(transfer->feeds_waiter, true)) return;
      transfer != nullptr ? marked.push_back(transfer) : unissued.push_back(&each);
    };
    visit(half);
    // NOLINTNEXTLINE(modernize-loop-convert): `visit` appends
    for (std::size_t i = 0; i < marked.size(); ++i) {
      TransferOperation& next = *marked[i];
      next.for_each_edge([&](const scheduler::Edge& edge) { visit(*edge.earlier); });
      if (next.partner == nullptr) continue;
      visit(*next.partner);
      if (next.side == Side::send) next.take_steps();
    }
    if (unissued.empty()) return true;
    for (Operation* each : unissued) each->retain();
    for (Operation* each : marked) each->retain();
  }
  const bool is_in_time = std::ranges::all_of(unissued, [&](Operation* each) {
    return scheduler_.fence_of(*each, deadline, Scheduler::OnFailure::wait) || each->wait(deadline);
  });
  Scheduler::Section section(scheduler_);
  for (Operation* each : unissued) section.release(*each);
  for (TransferOperation* each : marked) {
    each->feeds_waiter = is_in_time;  // Else the next call must look behind them again.
    section.release(*each);
  }
  return is_in_time;
}

bool StreamWaits::prepare_to_park(TransferOperation& half) {
  const Scheduler::Section section(scheduler_);
  if (half.settled() || half.lane != nullptr) return false;
  return half.is_parked_on = true;
}

void StreamWaits::park(TransferOperation& half, Stream stream, const device::Done& before_release) {
  device::Steps& steps = *half.device.server.steps;
  // What is submitted from here on must be able to run behind the waiter, or else on it.
  auto waiter = steps.park(stream, half.view.size(), [&] {
    const bool has_commands = !scheduler_.idle();
    for (const auto& each : devices_) {
      if (each->server.steps.get() == &steps) each->server.flush(has_commands);
    }
  });
  const Scheduler::Section section(scheduler_);
  if (PeerOperation* const remote = PeerOperation::of(half))
    remote->peer_transfer->waiter = waiter->id;
  if (!half.parked) half.parked = std::make_unique<TransferOperation::Parked>();
  half.parked->push_back({std::move(waiter), before_release});
  if (half.settled() || (half.failure && !half.is_external)) half.release_streams();
}

}  // namespace peerlane::runtime
