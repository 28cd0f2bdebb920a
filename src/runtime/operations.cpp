#include "runtime/operations.hpp"

#include <algorithm>
#include <utility>

#include "memory/host_copy.hpp"
#include "runtime/device_state.hpp"

namespace peerlane::runtime {

std::string full_name(const Operation& operation) {
  if (operation.is_gate) return operation.describe();
  return fmt::format("{} on {}", operation.describe(), operation.device.label);
}

GateOperation::GateOperation(DeviceState& where, backend::FencePtr callers)
    : Operation(where, Work::mixed) {
  is_gate = true;
  fence = std::move(callers);
}

void HostCopyOperation::add(Part part) {
  part.offset = round_up(block_bytes, memory::HostBlock::alignment);
  block_bytes = part.offset + part.view.size();
  staged |=
      part.pinned;  // The driver would copy host to host on the server's thread, in stream order.
  waits_on_host |= part.view.layout || parts.size() >= 2;
  parts.push_back(std::move(part));
}

std::string HostCopyOperation::describe() const {
  std::uint64_t total = 0;
  for (const Part& part : parts) total += part.view.size();
  return fmt::format("{} of {} bytes", name, total);
}

void HostCopyOperation::issue(backend::Stream& stream) {
  const auto direction =
      work == Work::upload ? backend::Direction::upload : backend::Direction::download;
  for (const Part& part : parts)
    memory::enqueue_copy(stream, direction, part.view, address_of(block.get()) + part.offset);
}

// The calls of `done` all come on the stager's thread.
void HostCopyOperation::stage(const transfer::Endpoint::Done& done) {
  const auto open = std::make_shared<std::pair<std::size_t, Failure>>(parts.size(), nullptr);
  for (const Part& part : parts) {
    const Address host = address_of(block.get()) + part.offset;
    transfer::Stager::Place from{part.pinned ? nullptr : &device.server, part.view};
    transfer::Stager::Place to{nullptr, {{host, host + part.view.size()}}};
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

std::shared_ptr<const void> HostCopyOperation::conclude() {
  if (work == Work::download && !failure) return {};
  if (!staged) block.reset();  // Pinned, so it goes back to its pool at once.
  return std::move(block);
}

std::string FillOperation::describe() const {
  return fmt::format("fill of {} bytes", extent.size());
}

void FillOperation::issue(backend::Stream& stream) {
  if (!extent.empty()) stream.fill(extent, pattern);
}

TransferOperation::TransferOperation(DeviceState& where, Side which, std::uint64_t number,
                                     const Region& region, Selection bytes,
                                     const TransferOptions& options)
    : Operation(where, Work::copy) {
  side = which;
  id = number;
  device_index = where.index;
  view = std::move(bytes);
  reach = region.reach;
  insisted = options.route;
  posted = Clock::now();
  deadline = after(posted, options.timeout);
}

std::string TransferOperation::describe() const {
  if (of_copy) return side == Side::send ? "copy from a buffer" : "copy to a buffer";
  return fmt::format("{} {}", transfer::name_of(side), id);
}

void TransferOperation::plan(TransferOperation& receive, transfer::Choice route) {
  choice = receive.choice = route;
  paired = receive.paired = std::max(posted, receive.posted);
  staged = route.route == Route::staged;
  target = &receive;
  work = reach == backend::Reach::host ? Work::upload
         : receive.reach == backend::Reach::host
             ? Work::download
             : Work::copy + static_cast<std::uint32_t>(receive.device_index);
}

void TransferOperation::issue(backend::Stream& stream) {
  if (work == Work::upload)
    return memory::enqueue_copy(stream, backend::Direction::upload, target->view, view.range.begin);
  if (work == Work::download)
    return memory::enqueue_copy(stream, backend::Direction::download, view,
                                target->view.range.begin);
  if (view.size() > 0) stream.copy(target->view.range.begin, *target->device.context, view.range);
}

bool TransferOperation::issue_with(backend::Stream& stream, kernels::Signal signal) {
  if (!device.small_copy || work < Work::copy || target->device.context != device.context ||
      view.size() == 0 || view.size() > kernels::SmallCopy::most_bytes) {
    return false;
  }
  kernels::SmallCopy::launch(stream, *device.small_copy, target->view.range.begin, view.range,
                             signal);
  return true;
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

std::shared_ptr<const void> TransferOperation::conclude() {
  if (!failure && side == Side::send) {
    elapsed = static_cast<TransferOperation*>(partner)->elapsed = Clock::now() - paired;
  }
  return {};
}

Report TransferOperation::report() const {
  return {.route = choice.route, .reason = choice.reason, .bytes = view.size(), .time = elapsed};
}

}  // namespace peerlane::runtime
