#pragma once

#include <peerlane/timeout.hpp>

#include <chrono>
#include <string>

namespace peerlane {

/// Encrypts TCP. The files are PEM. Without any, a certificate is made up for the runtime's life,
/// which is safe because the secret is proven for each TLS session.
struct Tls {
  std::string certificate_file{};
  std::string key_file{};
  /// If given, the other end's certificate must come from it. Its names are not checked.
  std::string authority_file{};
};

/// Options of `send_message` and `receive_message`.
struct MessageOptions {
  /// Empty means this runtime; an unknown name is `not_found`.
  std::string peer{};
  /// Counted from the call; `forever` is allowed.
  Timeout timeout = std::chrono::minutes(10);
};

}  // namespace peerlane
