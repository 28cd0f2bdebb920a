#pragma once

#include "scheduler/group.hpp"

namespace peerlane::scheduler {

/// Whether operations that entered now would be sure to run: they would wait for no missing partner
/// and no peer, and read the result of no transfer that can still be stopped. The search ends at
/// the members of `own`, which may be null: either all calls of a part need such a one alike, or it
/// is a part that was sure to run. False may also mean that it would take long to tell. Under the
/// scheduler's lock.
bool are_sure_to_run(std::span<Operation* const> operations, const Group* own);

}  // namespace peerlane::scheduler
