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
    set
  };

  /// Types from here on are for later releases, and are skipped.
  static constexpr Type first_optional{64};
  static constexpr std::uint32_t longest_name = 255;
  static constexpr std::uint32_t longest_text = 2048;
  static constexpr std::uint32_t longest_message = 1 << 20;

  [[nodiscard]] std::span<char> bytes() noexcept {
    return {reinterpret_cast<char*>(this), sizeof *this};
  }
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(this), sizeof *this};
  }

  Type type = Type::heartbeat;
  std::uint8_t error = 0;  ///< An `Errc`, whose text is the body; or 0.
  std::uint8_t route = 0;  ///< One more than a `Route` that is insisted on; or 0.
  bool only_if_awaited : 1 = false;
  std::uint8_t unused : 7 = 0;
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

}  // namespace peerlane::transfer
