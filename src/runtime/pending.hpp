// Tells people what operations wait for. Called under the scheduler's lock.
#pragma once

#include <peerlane/status.hpp>

#include <string>
#include <vector>

#include "runtime/device_state.hpp"
#include "runtime/remote_operation.hpp"
#include "transfer/peers/peers.hpp"

namespace peerlane::runtime {

std::string waits_for(Operation& operation, transfer::Peers& peers);

/// In the order of their calls. Of more than `most`, halves come first: one that is stuck may have
/// a long tail of other work.
std::vector<Pending> list_pending(const std::vector<Journal*>& journals, transfer::Peers& peers,
                                  std::size_t most);

}  // namespace peerlane::runtime
