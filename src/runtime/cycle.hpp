#pragma once

#include "base/failure.hpp"
#include "runtime/operation.hpp"

namespace peerlane::runtime {

/// Prepares the newest half and its partner to move as one: returns a failure that names the cycle
/// if the newest waits for its partner, however indirectly; else gives both the same rank.
///
/// Ranks keep the search short. It leaves out all that ranks below the partner, and lowers what it
/// visits, so the next pair of a pipeline does not visit that again.
Failure order_pair(Operation& newest, Operation& partner);

}  // namespace peerlane::runtime
