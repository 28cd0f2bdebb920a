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

bool StreamWaits::prepare_to_park(TransferOperation& half) {
  const Scheduler::Section section(scheduler_);
  if (half.settled() || half.lane != nullptr) return false;
  half.is_parked_on = true;
  if (half.stage_reached == scheduler::Stage::held && half.partner != nullptr)
    static_cast<TransferOperation&>(half.side == Side::send ? half : *half.partner).take_steps();
  return true;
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
