// The library's log: standard error, at the level in PEERLANE_LOG (default `warning`). A reader
// that stops holds up no caller: see `LineWriter`.
#pragma once

#include <string_view>

namespace peerlane::log {

/// For a program that is peerlane's own: the level where PEERLANE_LOG is not set. It is a literal.
void set_default_level(const char* name) noexcept;

// The application may call `setenv` at any time, and that is not safe beside a `getenv`. So a
// thread of the library uses what PEERLANE_LOG was when one of the application's last logged or
// started one.
void note_setting();
void use_noted_setting() noexcept;

void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);
/// What an option has asked for: shown at any level but `off`.
void requested(std::string_view message);
/// A line as it is, whatever the level.
void plain(std::string_view line);

/// Gives the lines that wait a second to leave. `exit` does that by itself.
void flush();

}  // namespace peerlane::log
