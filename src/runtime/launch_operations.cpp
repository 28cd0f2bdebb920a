#include "runtime/launch_operations.hpp"

#include <cstring>

#include "jit/arguments.hpp"
#include "jit/launch_check.hpp"
#include "scheduler/device_state.hpp"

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
  if (geometry.empty()) return;
  const backend::Launch plain{
      kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
  if (!extras || extras->profiles.empty()) return stream.launch(plain);

  std::shared_ptr<const backend::Timestamp> before;
  for (const auto& clocks : extras->profiles) {
    if (clocks->contains(&stream)) continue;
    if (!before) before = stream.stamp();
    (*clocks)[&stream] = {before, before};
  }
  stream.launch(plain);
  const auto after = stream.stamp();
  for (const auto& clocks : extras->profiles) (*clocks)[&stream].last = after;
}

backend::Launch LaunchOperation::launch() const {
  if (geometry.empty() || (extras && (extras->grid || !extras->profiles.empty()))) return {};
  return {kernel->function.get(), geometry, {arguments.data(), arguments.size()}};
}

void LaunchOperation::inspect() {
  const auto* const records =
      reinterpret_cast<const jit::BoundsViolation*>(extras->violations.get());
  if (const Failure violation = jit::find_violation(records, *kernel->function)) raise(violation);
}

std::shared_ptr<const void> LaunchOperation::conclude(Time /*now*/) {
  kernel.reset();
  if (extras && !extras->profiles.empty())
    return std::move(extras);  // Events are the driver's to free.
  extras.reset();
  return {};
}

ProfileEnd::ProfileEnd(DeviceState& where, std::shared_ptr<Clocks> read)
    : Operation(where, Work::compute), clocks(std::move(read)) {
  staged = true;
}

void ProfileEnd::stage(const device::Endpoint::Done& done) {
  device.server.post([this, done] {
    done(attempt([&] {
      for (const auto& [one, start] : *clocks) {
        for (const auto& [other, end] : *clocks)
          elapsed = std::max(elapsed, end.last->since(*start.first));
      }
    }));
  });
}

}  // namespace peerlane::runtime
