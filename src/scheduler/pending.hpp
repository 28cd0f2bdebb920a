// Tells people what operations wait for. Called under the scheduler's lock.
#pragma once

#include <peerlane/status.hpp>

#include <string>
#include <vector>

#include "scheduler/device_state.hpp"
#include "scheduler/remote_operation.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::scheduler {

std::string waits_for(Operation& operation, transfer::Peers& peers);

/// In the order of their calls. Of more than `max`, halves come first: one that is stuck may have
/// a long tail of other work.
std::vector<Pending> list_pending(const std::vector<Journal*>& journals, transfer::Peers& peers,
                                  std::size_t max);

}  // namespace peerlane::scheduler
