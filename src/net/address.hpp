#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace peerlane::net {

/// `unix:PATH`, or `tcp://HOST:PORT` with a name, an IPv4 address or an IPv6 one in brackets.
struct Url {
  /// Throws `invalid_argument`.
  static Url parse(std::string_view text);

  [[nodiscard]] bool is_unix() const noexcept { return !path.empty(); }
  /// Whether it can only be of this machine.
  [[nodiscard]] bool is_local() const noexcept {
    return is_unix() || host.starts_with("127.") || host == "::1";
  }
  [[nodiscard]] std::string text() const;

  std::string path{};  ///< Absolute.
  std::string host{};
  std::uint16_t port = 0;
};

/// Each interface that is up, by name, with each of its addresses that a `Url` can hold. Throws
/// `unavailable`.
std::vector<std::pair<std::string, std::string>> interface_addresses();

}  // namespace peerlane::net
