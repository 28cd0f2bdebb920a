#pragma once

#include <peerlane/error.hpp>

#include <fmt/core.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace peerlane {

/// An error as a value, shared among the operations that it fails. Null means success.
using Failure = std::shared_ptr<const Error>;

template <class... Args>
Failure make_failure(Errc code, fmt::format_string<Args...> format, Args&&... args) {
  return std::make_shared<const Error>(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void raise(Errc code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws a new `Error`: a copy would share its text in a way that ThreadSanitizer cannot see.
[[noreturn]] inline void raise(const Failure& failure) {
  throw Error(failure->code(), failure->what());
}

/// The exception being handled. Call it only inside a `catch`.
Failure current_failure();

/// Runs `action`, and returns what it threw.
template <class Action>
Failure attempt(Action&& action) {
  try {
    std::forward<Action>(action)();
    return {};
  } catch (...) {
    return current_failure();
  }
}

/// With control characters escaped, so that it cannot steer a terminal or start a line of a log.
std::string printable(std::string_view text);
/// A user's text for a message: quoted, with control characters escaped, and cut if very long.
std::string quote(std::string_view text, std::size_t longest = 200);

}  // namespace peerlane
