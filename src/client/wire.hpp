// What a client and its node say to each other, as docs/node-protocol.md has it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/failure.hpp"

namespace peerlane::client {

inline constexpr std::uint64_t protocol_version = 4;

enum class Type : std::uint8_t {
  // The node's.
  answer = 100,
  refused,
  taken,
  data,
  heartbeat,
  goodbye,
  peer_change,
  runtime_status,  ///< The whole answer of a runtime that is no node, to `only_status`.
  // The client's.
  hello = 128,
  describe,
  allocate,
  release,
  strided,
  blocks,
  concat,
  write,
  read,
  fill,
  clear_failure,
  compile,
  load,
  launch,
  send,
  receive,
  copy,
  cancel,
  send_message,
  receive_message,
  forget,
  keep,
  open,
  drop,
  add_peer,
  remove_peer,
  route,
  memory_usage,
  trim,
  tensor_map,
  start_profile,
  end_profile,
  pending,
  stats,
  status,
  close,
  peers,
  put_back,
  on_peer,
  unsubscribe,
  expose,
  withdraw,
  remote,
  get,
  put,
  record,
  run,
};

struct Header {
  /// Of a request: it asks for `taken`.
  static constexpr std::uint16_t wants_taken = 1;
  /// Of `hello`: the connection is for `status` alone.
  static constexpr std::uint16_t only_status = 1;

  static Header of(std::string_view bytes) noexcept {
    Header header;
    bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
    return header;
  }
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(this), sizeof *this};
  }

  Type type = Type::heartbeat;
  std::uint8_t error = 0;  ///< An `Errc`, whose text is the body; or 0.
  std::uint16_t flags = 0;
  std::uint32_t length = 0;
  std::uint64_t serial = 0;
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

static_assert(sizeof(Header) == 32);

/// Some bytes of a buffer or a view, which is known by the serial of the request that made it.
struct Ref {
  std::uint64_t handle = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// What a launch does with an argument.
enum Use : std::uint64_t {
  reads = 1,
  writes = 2,
  by_value = 4,
  with_view = 8,
  as_tensor = 16,
  with_element = 32
};

}  // namespace peerlane::client
