// Tells people what operations wait for. Called under the scheduler's lock.
#pragma once

#include <peerlane/status.hpp>

#include <string>
#include <vector>

#include "runtime/peer_operation.hpp"
#include "scheduler/device_state.hpp"
#include "transfer/peer/peer.hpp"

namespace peerlane::runtime {

std::string waits_for(Operation& operation);

struct PendingDetails : Pending {
  bool is_message = false;
  bool is_unpaired = false;  ///< It needs a partner, and knows of none.
};

/// For people: `pid 7 on node1`.
std::string this_process();

/// In the order of their calls. Of more than `max`, halves come first: one that is stuck may have
/// a long tail of other work.
std::vector<PendingDetails> list_pending(const std::vector<scheduler::Journal*>& journals,
                                         std::size_t max);

}  // namespace peerlane::runtime
