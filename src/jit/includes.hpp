#pragma once

#include <peerlane/kernel.hpp>

#include <optional>
#include <string>

namespace peerlane::jit {

/// The path, size and checksum of each of the user's files that `source` may include, however
/// indirectly. It does not evaluate conditions, and counts every file that a name could mean, so it
/// errs only toward a recompile.
///
/// Nothing if the output cannot be foretold: an `#include` of a macro, or a use of the date or
/// time.
std::optional<std::string> fingerprint_includes(const KernelSource& source);

}  // namespace peerlane::jit
