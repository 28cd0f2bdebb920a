#pragma once

#include <peerlane/peers.hpp>

#include <optional>
#include <string>

namespace peerlane::cli {

/// How a command proves itself to the other end, as its user has said.
struct LoginOptions {
  /// From the file, or else PEERLANE_SECRET. Throws `invalid_argument` if `url` needs one in vain.
  [[nodiscard]] std::string secret_for(const std::string& url) const;
  /// Any of its files turns it on.
  [[nodiscard]] std::optional<Tls> wanted_tls() const;

  std::string secret_file;
  bool uses_tls = false;
  Tls tls;
};

}  // namespace peerlane::cli
