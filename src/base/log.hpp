// The library's log: standard error, at the level in PEERLANE_LOG (default `warning`).
#pragma once

#include <string_view>

namespace peerlane::log {

void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);
/// What an option has asked for: shown at any level but `off`.
void requested(std::string_view message);

}  // namespace peerlane::log
