#pragma once

#include "scheduler/group.hpp"

namespace peerlane::scheduler {

/// Whether all that `parts` would wait for, if they entered now, needs no missing partner and no
/// peer; but for the members of `own`, which may be null. False may also mean that it would take
/// long to tell. Under the scheduler's lock.
bool would_start_unaided(std::span<Operation* const> parts, const Group* own);

}  // namespace peerlane::scheduler
