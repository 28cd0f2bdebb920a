#include "scheduler/operation.hpp"

#include "scheduler/device_state.hpp"

namespace peerlane::scheduler {

std::string Operation::full_name() const {
  return is_gate || is_message ? describe() : fmt::format("{} on {}", describe(), device.label);
}

void Operation::before_wait() noexcept { device.reporter.recall_servers(); }

GateOperation::GateOperation(DeviceState& where, backend::FencePtr callers)
    : Operation(where, Work::mixed) {
  is_gate = true;
  waits.push_back(callers);
  fence = std::move(callers);
}

}  // namespace peerlane::scheduler
