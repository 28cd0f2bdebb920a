#pragma once

#include "tools/cli/output.hpp"

namespace peerlane::cli {

/// Compares the answers of several runtimes, of which those with an `error` are skipped. Returns
/// the halves without a partner, those that are alike as one, each with where its partner is
/// missing. Throws `invalid_argument` if two runtimes have one name.
Json find_unpaired(const Json& statuses);

}  // namespace peerlane::cli
