#pragma once

#include "tools/cli/commands.hpp"

namespace peerlane::cli {

/// One of the two ends of a selftest between machines. Both come to the same results.
int run_remote_selftest(const CommonOptions& common, const SelftestOptions& options);

}  // namespace peerlane::cli
