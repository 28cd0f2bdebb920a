#pragma once

#include "backend/backend.hpp"

namespace peerlane::transfer {

/// Whether bytes that `from` writes to `to`, as the `direct` route does, really arrive. Drivers
/// have been seen to grant peer access and then drop the writes. Blocks; throws if it cannot tell.
bool probe(backend::Context& from, backend::Context& to);

}  // namespace peerlane::transfer
