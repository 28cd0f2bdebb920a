// What peers say to each other, as docs/protocol.md has it.
#pragma once

#include <peerlane/transfer.hpp>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/failure.hpp"
#include "views/manifest.hpp"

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
    place,
    ask,
    give,
    release,
    relayed,
    drained,
    pulled,
    held,
    ucx_address,
    ucx_data,
    // On every connection again.
    ask_turns,
    turns,
    // Only with `ipc` again.
    devices,
    posted,
    unposted,
    state,
    pushed,
    unable,
    closed,
    // On every connection: one-sided access.
    look_up,
    found,
    get,
    put,
    got,
    // Only with `ipc`.
    exposed,
    withdrawn,
    // On every connection: data sockets that are idle.
    retire,
    reopen,
    // On every connection, and then only with `ucx`.
    ucx_state,
    ucx_fetched,
    // Only with `ipc`: captured pairs.
    bind,
    unbound,
    // On every connection: batches.
    batch,
    batch_answer,
    batch_verdict,
    // In place of `introduce`: the first frame of a node's client, and a runtime's answer to one
    // that wants only the status.
    status = 107,
    hello = 128
  };
  enum class Ask : std::uint8_t { device, segment, layout, relay };
  /// What `propose` offers, and `accept` takes of that.
  enum Feature : std::uint64_t { ipc = 1, ucx = 2, rdma = 4, joined = 8 };

  /// Types from here on are for later releases, and are skipped.
  static constexpr Type first_optional{64};
  static constexpr std::uint32_t longest_name = 255;
  static constexpr std::uint32_t longest_text = 2048;
  static constexpr std::uint32_t longest_message = 1 << 20;
  static constexpr std::uint32_t longest_small = 64 << 10;
  static constexpr std::uint32_t longest_layout = 16 << 20;
  /// Enough for as many pieces as a view has by default.
  static constexpr std::uint32_t longest_view = 65 << 20;
  static constexpr unsigned max_asks = 16;

  /// Throws what ends the connection, if its body is too long. Not for a data socket.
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
  bool pushes : 1 = false;  ///< The sender is the one that maps the other's memory.
  bool staged : 1 = false;
  bool is_late : 1 = false;
  bool of_exposure : 1 = false;
  bool writable : 1 = false;
  bool captured : 1 = false;
  std::uint32_t length = 0;  ///< Of the body that follows.
  std::uint64_t serial = 0;  ///< The sender's number for a transfer or a message.
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

static_assert(sizeof(Frame) == 32);

static_assert(static_cast<int>(Route::ucx) == 4 && static_cast<int>(Errc::shutting_down) == 14,
              "the wire has these numbers");

/// A route as `Frame::kind`.
inline std::uint8_t number_of(Route route) noexcept {
  return static_cast<std::uint8_t>(static_cast<int>(route) + 1);
}

/// For how many ids a peer's sends may leave failed turns with a runtime of that `failed_turns`.
inline std::uint64_t room_for_turns(std::uint64_t limit) noexcept {
  return 2 * std::clamp<std::uint64_t>(limit, 1024, std::uint64_t{1} << 60);
}

/// The body of `propose` and `accept`: how far that end has come with the other.
struct Resumption {
  std::uint64_t session = 0;       ///< The token of the connection that began it; 0 if none has.
  std::uint64_t last_offered = 0;  ///< The last of the other end's serials that it has taken.
  std::uint64_t last_sent = 0;     ///< The last of its own.
  // Its `Limits`.
  std::uint64_t failed_turns = 0;
  std::uint64_t pending_operations = 0;
};

/// Throws what ends the connection.
template <class... Args>
void require_frame(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds)
    raise(Errc::peer_lost, "it broke the protocol with {}",
          fmt::format(format, std::forward<Args>(args)...));
}

inline void Frame::check_length() const {
  std::uint32_t max = error != 0 || type >= first_optional ? longest_text : 0;
  if (max == 0) {
    switch (type) {
      case Type::get:
      case Type::put: max = longest_view; break;
      case Type::found:
      case Type::offer: max = Manifest::max_encoded_bytes; break;
      case Type::data: max = longest_small; break;
      case Type::message: max = longest_message; break;
      case Type::give: max = longest_layout; break;
      case Type::devices:
      case Type::ucx_data:
      case Type::ucx_address: max = 64 << 10; break;
      case Type::batch:
      case Type::look_up:
      case Type::place:
      case Type::relayed:
      case Type::drained: max = longest_name; break;
      default: break;
    }
  }
  require_frame(length <= max, "a body of {} bytes where {} are allowed", length, max);
}

}  // namespace peerlane::transfer
