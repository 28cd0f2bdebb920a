#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace peerlane {

/// Why an operation failed. May gain members.
enum class Errc {
  invalid_argument = 1,
  not_found,
  out_of_memory,
  resource_limit,
  compile_failed,
  size_mismatch,
  timeout,
  cancelled,
  dependency_failed,
  device_lost,
  peer_lost,
  unauthorized,
  unavailable,
  shutting_down,
};

/// The code's name as it is spelled above.
std::string_view to_string(Errc code) noexcept;

/// The one exception. `what()` names the operation, the cause, the numbers and the remedy.
///
/// A call that returns a future throws only for misuse, and then has no effect. Other calls throw
/// every error.
class Error : public std::runtime_error {
 public:
  Error(Errc code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] Errc code() const noexcept { return code_; }

 private:
  Errc code_;
};

}  // namespace peerlane
