#include "runtime/transfer_operation.hpp"

#include <algorithm>
#include <utility>

#include "scheduler/device_state.hpp"
#include "scheduler/tenant.hpp"

namespace peerlane::runtime {

TransferOperation::TransferOperation(DeviceState& where, Side which, std::uint64_t number,
                                     backend::Reach memory, Selection bytes,
                                     const TransferOptions& options, const Tenant* client)
    : Operation(where, Work::copy, Clock::now()) {
  side = which;
  id = number;
  device_index = where.index;
  view = std::move(bytes);
  reach = memory;
  insisted = options.route;
  posted = created;
  deadline = after(posted, options.timeout);
  role = side == Side::send ? scheduler::Role::lead : scheduler::Role::follower;
  if (client != nullptr) {
    space = client->space;
    account = client->account.get();
  }
}

std::string TransferOperation::describe() const {
  if (of_copy) return side == Side::send ? "copy from a buffer" : "copy to a buffer";
  return fmt::format("{} {}", transfer::name_of(side), id);
}

Failure TransferOperation::plan(TransferOperation& receive, transfer::RouteChoice route) {
  choice = receive.choice = route;
  paired = receive.paired = std::max(posted, receive.posted);
  target = &receive;
  work = reach.is_pinned           ? Work::upload
         : receive.reach.is_pinned ? Work::download
                                   : Work::copy + static_cast<std::uint32_t>(receive.device_index);

  if (route.route == Route::staged) {
    starts = Start::when_finished;
    Failure refusal = plan_packing(*this);
    if (!refusal) refusal = plan_packing(receive);
    receive.without_kernels = without_kernels;
    return refusal;
  }

  const device::Copier& copier = copying().device.server.copier;
  alone =
      copier.plan(receive.view, view, route.pulls ? device::Link::peer : copier.link_of(ends()));
  Failure refusal = note(copier, alone);
  receive.without_kernels = without_kernels;
  if (route.pulls) {  // Its lanes are those of the sender's GPU.
    starts = Start::when_finished;
    if (alone.shared_runs > 0) mover = Mover::kernel;
    return refusal;
  }
  shared_runs = alone.shared_runs;
  // The driver may refuse any pitch, and then each row is a call.
  const bool one_call = mover == Mover::copy || (work >= Work::copy && mover == Mover::kernel);
  if (shared_runs > 0) mover = Mover::kernel;
  waits_on_host = !one_call || (mover == Mover::kernel && device.server.copier.is_throttled());
  if (feeds_waiter || receive.feeds_waiter) take_steps();
  return refusal;
}

void TransferOperation::take_steps() {
  if (!device.server.has_steps() || choice.route != Route::direct || choice.pulls) return;
  starts = Start::when_finished;
  mover = Mover::kernel;
}

void TransferOperation::release_streams() {
  if (!parked) return;
  // Its copy may be running. Steps can be taken back, but without them it may lie behind the
  // stream.
  if (!settled() && partner != nullptr && device.server.has_steps()) {
    device.server.drop_abandoned();
    return partner->device.server.drop_abandoned();
  }
  for (const ParkedStream& each : *parked) {
    if (failure && each.before_release) each.before_release(failure);
  }
  parked.reset();
}

Failure TransferOperation::plan_packing(const TransferOperation& half) {
  if (!half.view.pattern) return {};
  const device::Copier& copier = half.device.server.copier;
  return note(copier, copier.plan(half.view, packed(view), {half.device.context.get(), nullptr}));
}

Failure TransferOperation::note(const device::Copier& copier, const device::Plan& step) {
  mover = std::max(mover, step.mover);
  if (step.wants_kernel && step.mover != Mover::kernel) without_kernels = copier.without_kernels();
  return step.mover == Mover::batch ? copier.check(step) : nullptr;
}

backend::Ends TransferOperation::ends() const {
  return {work == Work::download ? nullptr : target->device.context.get(),
          work == Work::upload ? nullptr : copying().device.context.get()};
}

void TransferOperation::issue(backend::Stream& stream) {
  mover = alone.mover;
  device.server.copier.copy(stream, target->view, view, ends(), alone);
}

bool TransferOperation::issue_with(backend::Stream& stream, kernels::Signal signal) {
  return shared_runs == 1 &&
         device.server.copier.copy_and_signal(stream, only_copy(), ends(), signal);
}

void TransferOperation::list_copies(device::Copies& copies) const {
  device::list_copies(target->view, view, copies);
}

kernels::Copy TransferOperation::only_copy() const {
  return {target->view.rows_at(0).begin, view.rows_at(0).begin, view.size()};
}

void TransferOperation::drive(const device::Done& done) {
  if (choice.route == Route::direct) {
    DeviceState& mover_device = copying().device;
    device::DeviceServer& server = mover_device.server;
    if (view.size() == 0) return server.post([done] { done({}); });
    device::Move move{target->view, view, ends(), alone, &is_failed, done};
    move.prefers_engines = choice.pulls;
    move.crosses_link = choice.pulls || server.copier.link_of(ends()) != device::Link::local;
    for (const TransferOperation* half : {static_cast<const TransferOperation*>(this), target}) {
      if (half->parked && half->device.context == mover_device.context)
        move.last_for = half->parked->back().waiter->id;
    }
    return server.move(std::move(move));
  }
  const auto place_of = [](const TransferOperation& half) {
    return transfer::Stager::Place{half.reach.is_pinned ? nullptr : &half.device.server, half.view};
  };
  // Only a GPU's context can pin the slots.
  LocalDevice& home = LocalDevice::of(device.context->is_host() ? *target : *this);
  home.stager.move({{place_of(*this), place_of(*target)}}, done, &is_failed);
}

std::shared_ptr<const void> TransferOperation::conclude(Time now) {
  if (!failure && side == Side::send) {
    auto& receive = static_cast<TransferOperation&>(*partner);
    elapsed = receive.elapsed = now - paired;
    receive.mover = mover;
  }
  return {};
}

Report TransferOperation::report() const {
  Report report{choice.route, choice.reason, view.size(), elapsed, mover};
  if (without_kernels != nullptr)
    report.reason +=
        fmt::format("; the driver's copies moved its pieces, because {}", without_kernels);
  return report;
}

}  // namespace peerlane::runtime
