// What peers say to each other, as docs/protocol.md has it.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/failure.hpp"

namespace peerlane::transfer {

static_assert(std::endian::native == std::endian::little);

struct Frame {
  enum class Type : std::uint8_t {
    introduce = 1,
    propose,
    accept,
    heartbeat,
    offer,
    message,
    paired,
    ready,
    data,
    done,
    withdraw,
    refuse,
    forget,
    waiting,
    set,
    // Only where both ends have agreed on `ipc`, and then `ucx`.
    source,
    ask,
    give,
    release,
    relayed,
    drained,
    pulled,
    held,
    ucx_address,
    ucx_data
  };
  enum class Ask : std::uint8_t { device, segment, layout, relay };
  /// What `propose` offers, and `accept` takes of that.
  enum Feature : std::uint64_t { ipc = 1, ucx = 2, rdma = 4, joined = 8 };

  /// Types from here on are for later releases, and are skipped.
  static constexpr Type first_optional{64};
  static constexpr std::uint32_t longest_name = 255;
  static constexpr std::uint32_t longest_text = 2048;
  static constexpr std::uint32_t longest_message = 1 << 20;
  static constexpr std::uint32_t longest_layout = 16 << 20;
  static constexpr unsigned most_asks = 16;

  /// Throws what ends the connection, if its body is too long. Not for `data`.
  void check_length() const;

  [[nodiscard]] std::span<char> bytes() noexcept {
    return {reinterpret_cast<char*>(this), sizeof *this};
  }
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(this), sizeof *this};
  }

  Type type = Type::heartbeat;
  std::uint8_t error = 0;  ///< An `Errc`, whose text is the body; or 0.
  std::uint8_t kind = 0;   ///< By the type. Of a route, it is one more than the `Route`; or 0.
  bool only_if_awaited : 1 = false;
  bool relayed : 1 = false;
  std::uint8_t unused : 6 = 0;
  std::uint32_t length = 0;  ///< Of the body that follows.
  std::uint64_t serial = 0;  ///< The sender's number for a transfer or a message.
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

static_assert(sizeof(Frame) == 32);

/// Throws what ends the connection.
template <class... Args>
void require_frame(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds)
    raise(Errc::peer_lost, "it broke the protocol with {}",
          fmt::format(format, std::forward<Args>(args)...));
}

inline void Frame::check_length() const {
  std::uint32_t most = error != 0 || type >= first_optional ? longest_text : 0;
  if (most == 0) {
    switch (type) {
      case Type::message: most = longest_message; break;
      case Type::give: most = longest_layout; break;
      case Type::ucx_address: most = 64 << 10; break;
      case Type::source:
      case Type::ask:
      case Type::relayed:
      case Type::drained: most = longest_name; break;
      default: break;
    }
  }
  require_frame(length <= most, "a body of {} bytes where {} are allowed", length, most);
}

}  // namespace peerlane::transfer
