#pragma once

#include "base/failure.hpp"
#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// Prepares the newest half and its partner to move as one: returns a failure that names the cycle
/// if the newest waits for its partner, however indirectly; else gives both the same rank.
///
/// It searches from both ends and stops with the shorter search. Ranks keep the backward one short:
/// it leaves out all that ranks below the partner, and what a search has covered is ranked anew.
Failure order_pair(Operation& newest, Operation& partner);

}  // namespace peerlane::scheduler
