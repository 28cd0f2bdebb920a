#include "runtime/launch_operations.hpp"

namespace peerlane::runtime {

std::shared_ptr<const void> LaunchOperation::conclude(Time /*now*/) {
  prepared.kernel.reset();
  auto& extras = prepared.extras;
  if (extras && !extras->profiles.empty())
    return std::move(extras);  // Events are the driver's to free.
  extras.reset();
  return {};
}

ProfileEnd::ProfileEnd(DeviceState& where, std::shared_ptr<device::Clocks> read)
    : Operation(where, Work::compute), clocks(std::move(read)) {
  starts = Start::when_finished;
}

void ProfileEnd::drive(const device::Done& done) {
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
