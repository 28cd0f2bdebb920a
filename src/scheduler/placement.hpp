#pragma once

#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// Decides whether a held operation, or the pair that it leads, can start now. If so, gives it its
/// lane and the fences to wait for there. If not, blocks it on the stages that it needs of earlier
/// operations, and is to be called again once they have reached them.
///
/// So a stream only ever waits for a fence that exists, behind work that has been submitted.
bool place(Operation& lead);

}  // namespace peerlane::scheduler
