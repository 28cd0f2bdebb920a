#include "runtime/operations.hpp"

#include <algorithm>
#include <utility>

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

std::string HostCopyOperation::describe() const {
  return fmt::format("{} of {} bytes", work == Work::upload ? "write" : "read", extent.size());
}

void HostCopyOperation::issue(backend::Stream& stream) {
  if (extent.empty()) return;
  const Address host = address_of(block.get());
  if (work == Work::upload) {
    stream.upload(extent.begin, {host, host + extent.size()});
  } else {
    stream.download(host, extent);
  }
}

void HostCopyOperation::stage(const transfer::Endpoint::Done& done) {
  transfer::Stager::Place from{&device.server, extent.begin};
  transfer::Stager::Place to{nullptr, address_of(block.get())};
  if (work == Work::upload) std::swap(from, to);
  device.stager.move(from, to, extent.size(), done);
}

std::shared_ptr<const void> HostCopyOperation::conclude() {
  return work == Work::upload || failure ? std::move(block) : nullptr;
}

std::string FillOperation::describe() const {
  return fmt::format("fill of {} bytes", extent.size());
}

void FillOperation::issue(backend::Stream& stream) {
  if (!extent.empty()) stream.fill(extent, pattern);
}

std::string LaunchOperation::describe() const {
  return kernel ? "launch of " + kernel->entry : "launch";
}

void LaunchOperation::issue(backend::Stream& stream) {
  if (!geometry.empty()) stream.launch(launch());
}

backend::Launch LaunchOperation::launch() const {
  if (geometry.empty()) return {};
  return {kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
}

std::shared_ptr<const void> LaunchOperation::conclude() {
  kernel.reset();
  return {};
}

TransferOperation::TransferOperation(DeviceState& where, Side which, std::uint64_t number,
                                     Region& region, Extent bytes, const TransferOptions& options)
    : Operation(where, Work::copy) {
  side = which;
  id = number;
  device_index = where.index;
  extent = bytes;
  reach = region.reach;
  insisted = options.route;
  posted = Clock::now();
  deadline = after(posted, options.timeout);
  touch(region, bytes, side == Side::send, side == Side::receive);
}

std::string TransferOperation::describe() const {
  if (of_copy) return side == Side::send ? "copy from a buffer" : "copy to a buffer";
  return fmt::format("{} {}", transfer::name_of(side), id);
}

void TransferOperation::plan(TransferOperation& receive, transfer::Choice route) {
  choice = receive.choice = route;
  paired = receive.paired = std::max(posted, receive.posted);
  staged = route.route == Route::staged;
  target = &receive.device;
  destination = receive.extent.begin;
  work = Work::copy + static_cast<std::uint32_t>(target->index);
}

void TransferOperation::issue(backend::Stream& stream) {
  if (!extent.empty()) stream.copy(destination, *target->context, extent);
}

bool TransferOperation::issue_with(backend::Stream& stream, kernels::Signal signal) {
  if (!device.small_copy || target->context != device.context || extent.empty() ||
      extent.size() > kernels::SmallCopy::most_bytes) {
    return false;
  }
  kernels::SmallCopy::launch(stream, *device.small_copy, destination, extent, signal);
  return true;
}

void TransferOperation::stage(const transfer::Endpoint::Done& done) {
  // Only a GPU's context can pin the slots.
  DeviceState& home = device.context->is_host() ? *target : device;
  home.stager.move({&device.server, extent.begin}, {&target->server, destination}, extent.size(),
                   done);
}

std::shared_ptr<const void> TransferOperation::conclude() {
  if (!failure && side == Side::send) {
    elapsed = static_cast<TransferOperation*>(partner)->elapsed = Clock::now() - paired;
  }
  return {};
}

Report TransferOperation::report() const {
  return {.route = choice.route, .reason = choice.reason, .bytes = extent.size(), .time = elapsed};
}

}  // namespace peerlane::runtime
