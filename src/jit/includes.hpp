// The files that a compile may read, found before it runs.
#pragma once

#include <string>
#include <vector>

#include "backend/code.hpp"

namespace peerlane::jit {

struct Includes {
  /// The path, size and checksum of each of the user's files that the unit may include, however
  /// indirectly, and the paths of those that it may test for. The Toolkit's count by size and time.
  std::string fingerprint;
  /// False if the compiler may read a file that `fingerprint` lacks.
  bool is_complete = true;
  /// False if more than the unit and `fingerprint` may decide the output: the date or time, or a
  /// macro of the user's in an `#include`.
  bool is_cacheable = true;
  /// `Unit::undefined`: what `readable_folders` holds only without.
  std::vector<std::string> undefined;
};

/// It evaluates no conditions, and counts every file that a name could mean, so it errs only toward
/// a recompile. `system` has the real paths of the Toolkit's folders.
///
/// For a unit with `readable_folders`, throws `unauthorized` unless it is sure that the compiler
/// reads no other file. It reads none of those itself.
Includes find_includes(const backend::Unit& unit, const std::vector<std::string>& system);

}  // namespace peerlane::jit
