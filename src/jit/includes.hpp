#pragma once

#include <peerlane/kernel.hpp>

#include <optional>
#include <string>
#include <vector>

namespace peerlane::jit {

/// The path, size and checksum of each of the user's files that `source` may include, however
/// indirectly. It does not evaluate conditions, and counts every file that a name could mean, so it
/// errs only toward a recompile. A header in a `system` directory counts by its size and time, and
/// is not searched.
///
/// Nothing if the output cannot be foretold: an `#include` of a macro, or a use of the date or
/// time.
std::optional<std::string> fingerprint_includes(const KernelSource& source,
                                                const std::vector<std::string>& system);

}  // namespace peerlane::jit
