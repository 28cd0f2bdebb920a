#pragma once

#include "backend/host/abi.hpp"

namespace peerlane::backend::host {

/// Runs one block on the calling thread, its threads as fibers. Only a thread that waits for others
/// keeps a fiber, so a kernel without barriers is a plain loop. Returns null, or why it faulted.
const char* run_block(const abi::Entry& entry, const abi::Block& block);

}  // namespace peerlane::backend::host
