#include "runtime/launch_operations.hpp"

#include <cstring>

#include "jit/arguments.hpp"
#include "jit/launch_check.hpp"
#include "runtime/device_state.hpp"

namespace peerlane::runtime {

std::string LaunchOperation::describe() const {
  return kernel ? "launch of " + kernel->entry : "launch";
}

void LaunchOperation::issue(backend::Stream& stream) {
  if (extras && extras->grid) {
    std::array<std::uint32_t, 3> sizes{};
    std::memcpy(sizes.data(), extras->grid.get(), sizeof sizes);
    extras->shape.grid = {sizes[0], sizes[1], sizes[2]};
    geometry = jit::check_shape(extras->shape, device.context->info(), *kernel->function);
  }
  if (!geometry.empty()) stream.launch(launch());
}

backend::Launch LaunchOperation::launch() const {
  if (geometry.empty()) return {};
  return {kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
}

void LaunchOperation::inspect() {
  const auto* const records = reinterpret_cast<const jit::Trespass*>(extras->trespasses.get());
  if (const Failure trespass = jit::find_trespass(records, *kernel->function)) raise(trespass);
}

std::shared_ptr<const void> LaunchOperation::conclude() {
  kernel.reset();
  extras.reset();
  return {};
}

StampOperation::StampOperation(DeviceState& where, std::shared_ptr<Stamps> shared, bool is_end)
    : Operation(where, Work::compute), stamps(std::move(shared)), ends(is_end) {
  inspected = ends;
}

std::string StampOperation::describe() const {
  return ends ? "end of a profile" : "start of a profile";
}

void StampOperation::issue(backend::Stream& stream) {
  (ends ? stamps->end : stamps->start) = stream.stamp();
}

void StampOperation::inspect() {
  if (stamps->start && stamps->end)
    elapsed = stamps->end->since(*stamps->start);  // Else it has failed.
}

}  // namespace peerlane::runtime
