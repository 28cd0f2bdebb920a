// Runs test cases, so that neither a skip nor a filter that selects nothing passes for a success.
#pragma once

namespace test {

/// The exit status that CTest reports as skipped.
inline constexpr int skipped_status = 77;

/// Runs the cases that the command line selects, and returns the exit status. That is a failure if
/// a pattern of a filter has selected nothing; and `skipped_status` if all were skipped, or one was
/// `missing` something.
int run_cases(int argc, char** argv);

/// Says that the running case does not apply to this rig, and why. Another rig runs it.
void skip(const char* reason);
/// Says that it applies, but that this machine lacks something for it.
void missing(const char* reason);

}  // namespace test
