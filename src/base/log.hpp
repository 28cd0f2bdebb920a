// The library's log: standard error, at the level in PEERLANE_LOG (default `warning`).
#pragma once

#include <string_view>

namespace peerlane::log {

/// For a program that is peerlane's own: the level where PEERLANE_LOG is not set. It is a literal.
void set_default_level(const char* name) noexcept;

void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);
/// What an option has asked for: shown at any level but `off`.
void requested(std::string_view message);

}  // namespace peerlane::log
