// Tells people what operations wait for. Called under the scheduler's lock.
#pragma once

#include <peerlane/status.hpp>

#include <string>
#include <vector>

#include "runtime/device_state.hpp"

namespace peerlane::runtime {

std::string waits_for(Operation& operation);

std::vector<Pending> list_pending(const Devices& devices);

}  // namespace peerlane::runtime
