#pragma once

#include "transfer/copier.hpp"

namespace peerlane::transfer {

/// Whether bytes that `site` writes to `to`, by a copy and by a kernel, really arrive. Drivers have
/// been seen to grant peer access and then drop the writes. Blocks; throws if it cannot tell.
bool probe(const Site& site, backend::Context& to);

}  // namespace peerlane::transfer
