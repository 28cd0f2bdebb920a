#include "runtime/memory_operations.hpp"

namespace peerlane::runtime {

void HostCopyOperation::check(const DeviceState& where, const Part& part) {
  if (!part.view.pattern || part.pinned) return;
  const device::Copier& copier = where.server.copier;
  if (const Failure refusal =
          copier.check(copier.plan(part.view, packed(part.view), {where.context.get(), nullptr})))
    raise(refusal);
}

void HostCopyOperation::add(Part part) {
  part.offset = round_up(block_bytes, memory::HostBlock::alignment);
  block_bytes = part.offset + part.view.size();
  if (block_bytes >> 62 != 0)
    raise(Errc::invalid_argument, "the size overflows at part {}; name fewer bytes", parts.size());
  // The driver would copy host to host on the server's thread, in stream order.
  if (part.pinned) starts = Start::when_finished;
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
    device.server.copier.copy(stream, to, from, ends(),
                              device.server.copier.plan(to, from, ends()));
  }
}

void HostCopyOperation::stage(const Operation& operation, std::span<const Part> parts,
                              const memory::HostBlock& block, device::Done done) {
  LocalDevice& home = LocalDevice::of(operation);
  std::vector<transfer::Stager::Part> moves;
  for (const Part& part : parts) {
    auto& [from, to] = moves.emplace_back();
    from = {part.pinned ? nullptr : &home.server, part.view};
    to = {nullptr, packed(part.view, address_of(block.data.get()) + part.offset), block.pinned};
    if (operation.work == Work::upload) std::swap(from, to);
  }
  home.stager.move(std::move(moves), std::move(done));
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
  if (starts == Start::in_lane) block.reset();  // Pinned, so it goes back to its pool at once.
  return std::move(block);
}

std::string FillOperation::describe() const { return fmt::format("fill of {} bytes", view.size()); }

void FillOperation::issue(backend::Stream& stream) {
  if (view.pattern) return device.server.copier.fill(stream, view, pattern);
  if (view.size() > 0) stream.fill(view.range, pattern);
}

}  // namespace peerlane::runtime
