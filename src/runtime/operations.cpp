#include "runtime/operations.hpp"

#include <algorithm>
#include <utility>

#include "memory/host_copy.hpp"
#include "runtime/device_state.hpp"
#include "runtime/tenant.hpp"

namespace peerlane::runtime {

namespace {

/// What the planner needs to know of the other side of a read, a write or a staged chunk.
Selection packed(const Selection& view, Address start = 0) {
  return {{start, start + view.size()}};
}

}  // namespace

std::string full_name(const Operation& operation) {
  if (operation.is_gate || operation.is_message) return operation.describe();
  return fmt::format("{} on {}", operation.describe(), operation.device.label);
}

void Operation::before_wait() noexcept { device.reporter.recall_servers(); }

GateOperation::GateOperation(DeviceState& where, backend::FencePtr callers)
    : Operation(where, Work::mixed) {
  is_gate = true;
  fence = std::move(callers);
}

void HostCopyOperation::check(const DeviceState& where, const Part& part) {
  if (!part.view.pattern || part.pinned) return;
  const transfer::Copier& copier = where.copier;
  if (const Failure refusal =
          copier.check(copier.plan(part.view, packed(part.view), {where.context.get(), nullptr})))
    raise(refusal);
}

void HostCopyOperation::add(Part part) {
  part.offset = round_up(block_bytes, memory::HostBlock::alignment);
  block_bytes = part.offset + part.view.size();
  if (block_bytes >> 62 != 0)
    raise(Errc::invalid_argument, "the size overflows at part {}; name fewer bytes", parts.size());
  staged |=
      part.pinned;  // The driver would copy host to host on the server's thread, in stream order.
  waits_on_host |= part.view.pattern || parts.size() >= 2;
  check(device, part);
  parts.push_back(std::move(part));
}

backend::Ends HostCopyOperation::ends() const {
  return work == Work::upload ? backend::Ends{device.context.get(), nullptr}
                              : backend::Ends{nullptr, device.context.get()};
}

std::uint64_t HostCopyOperation::size() const {
  std::uint64_t total = 0;
  for (const Part& part : parts) total += part.view.size();
  return total;
}

std::string HostCopyOperation::describe() const {
  return fmt::format("{} of {} bytes", name, size());
}

void HostCopyOperation::issue(backend::Stream& stream) {
  for (const Part& part : parts) {
    const Selection host = packed(part.view, address_of(block.get()) + part.offset);
    const Selection& to = work == Work::upload ? part.view : host;
    const Selection& from = work == Work::upload ? host : part.view;
    device.copier.copy(stream, to, from, ends(), device.copier.plan(to, from, ends()));
  }
}

// The calls of `done` all come on the stager's thread.
void HostCopyOperation::stage(const transfer::Endpoint::Done& done) {
  const auto open = std::make_shared<std::pair<std::size_t, Failure>>(parts.size(), nullptr);
  for (const Part& part : parts) {
    transfer::Stager::Place from{part.pinned ? nullptr : &device.server, part.view};
    transfer::Stager::Place to{nullptr, packed(part.view, address_of(block.get()) + part.offset)};
    if (work == Work::upload) std::swap(from, to);
    device.stager.move(std::move(from), std::move(to), [open, done](const Failure& failed) {
      if (!open->second) open->second = failed;
      if (--open->first == 0) done(open->second);
    });
  }
}

std::vector<Bytes> HostCopyOperation::bytes() const {
  std::vector<Bytes> results;
  results.reserve(parts.size());
  for (const Part& part : parts)
    results.emplace_back(std::shared_ptr<const std::byte>(block, block.get() + part.offset),
                         part.view.size());
  return results;
}

std::shared_ptr<const void> HostCopyOperation::conclude(Time /*now*/) {
  if (work == Work::download && !failure) return {};
  if (!staged) block.reset();  // Pinned, so it goes back to its pool at once.
  return std::move(block);
}

std::string FillOperation::describe() const { return fmt::format("fill of {} bytes", view.size()); }

void FillOperation::issue(backend::Stream& stream) {
  if (view.pattern) return device.copier.fill(stream, view, pattern);
  if (view.size() > 0) stream.fill(view.range, pattern);
}

TransferOperation::TransferOperation(DeviceState& where, Side which, std::uint64_t number,
                                     backend::Reach memory, Selection bytes,
                                     const TransferOptions& options)
    : Operation(where, Work::copy, Clock::now()) {
  side = which;
  id = number;
  device_index = where.index;
  view = std::move(bytes);
  reach = memory;
  insisted = options.route;
  posted = created;
  deadline = after(posted, options.timeout);
  if (const Tenant* const client = Tenant::current) {
    space = client->space;
    account = client->account.get();
  }
}

std::string TransferOperation::describe() const {
  if (of_copy) return side == Side::send ? "copy from a buffer" : "copy to a buffer";
  return fmt::format("{} {}", transfer::name_of(side), id);
}

Failure TransferOperation::plan(TransferOperation& receive, transfer::Choice route) {
  choice = receive.choice = route;
  paired = receive.paired = std::max(posted, receive.posted);
  staged = route.route == Route::staged;
  target = &receive;
  work = reach == backend::Reach::host ? Work::upload
         : receive.reach == backend::Reach::host
             ? Work::download
             : Work::copy + static_cast<std::uint32_t>(receive.device_index);

  if (staged) {
    Failure refusal = plan_packing(*this);
    if (!refusal) refusal = plan_packing(receive);
    receive.without_kernels = without_kernels;
    return refusal;
  }

  alone = device.copier.plan(receive.view, view, ends());
  Failure refusal = note(device.copier, alone);
  receive.without_kernels = without_kernels;
  shared_runs = alone.shared_runs;
  // The driver may refuse any pitch, and then each row is a call.
  const bool one_call = mover == Mover::copy || (work >= Work::copy && mover == Mover::kernel);
  if (shared_runs > 0) mover = Mover::kernel;
  waits_on_host = !one_call || (mover == Mover::kernel && device.copier.rationed());
  return refusal;
}

Failure TransferOperation::plan_packing(const TransferOperation& half) {
  if (!half.view.pattern) return {};
  const transfer::Copier& copier = half.device.copier;
  return note(copier, copier.plan(half.view, packed(view), {half.device.context.get(), nullptr}));
}

Failure TransferOperation::note(const transfer::Copier& copier, const transfer::Plan& step) {
  mover = std::max(mover, step.mover);
  if (step.wants_kernel && step.mover != Mover::kernel) without_kernels = copier.without_kernels();
  return step.mover == Mover::batch ? copier.check(step) : nullptr;
}

backend::Ends TransferOperation::ends() const {
  return {work == Work::download ? nullptr : target->device.context.get(),
          work == Work::upload ? nullptr : device.context.get()};
}

void TransferOperation::issue(backend::Stream& stream) {
  mover = alone.mover;
  device.copier.copy(stream, target->view, view, ends(), alone);
}

bool TransferOperation::issue_with(backend::Stream& stream, kernels::Signal signal) {
  return shared_runs == 1 && device.copier.copy_and_signal(stream, only_copy(), ends(), signal);
}

void TransferOperation::list_copies(Copies& copies) const {
  transfer::list_copies(target->view, view, copies);
}

kernels::Copy TransferOperation::only_copy() const {
  return {target->view.rows_at(0).begin, view.rows_at(0).begin, view.size()};
}

void TransferOperation::stage(const transfer::Endpoint::Done& done) {
  const auto place_of = [](const TransferOperation& half) {
    return transfer::Stager::Place{
        half.reach == backend::Reach::host ? nullptr : &half.device.server, half.view};
  };
  // Only a GPU's context can pin the slots.
  DeviceState& home = device.context->is_host() ? target->device : device;
  home.stager.move(place_of(*this), place_of(*target), done);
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
