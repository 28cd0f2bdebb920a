#pragma once

#include <string>
#include <vector>

#include "base/files.hpp"

namespace peerlane::backend::host {

/// Runs `command` to its end, with its output in the file `log`. False if it is known to have
/// failed. Throws `std::system_error` if it cannot be started.
///
/// If this process ends first, in any way, the command is killed with all that it has started, and
/// `scratch` is removed; but a child that was forked meanwhile puts that off until it ends too.
bool run_subprocess(std::vector<std::string> command, std::vector<std::string> variables,
                    const std::string& log, const ScratchDirectory& scratch);

}  // namespace peerlane::backend::host
