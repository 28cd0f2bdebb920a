// The part of Perfetto's trace format that a timeline uses: Protocol Buffers, with the field
// numbers of its protos/perfetto/trace.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace peerlane::perfetto {

/// The keys of fields, by the type that each has on the wire.
constexpr std::uint32_t number_key(std::uint32_t field) { return field << 3; }
constexpr std::uint32_t fixed_key(std::uint32_t field) { return field << 3 | 1; }
constexpr std::uint32_t bytes_key(std::uint32_t field) { return field << 3 | 2; }

struct Trace {
  static constexpr auto packet = bytes_key(1);
};

struct Packet {
  static constexpr auto timestamp = number_key(8);
  static constexpr auto sequence = number_key(10);
  static constexpr auto event = bytes_key(11);
  static constexpr auto interned = bytes_key(12);
  static constexpr auto flags = number_key(13);
  static constexpr auto track = bytes_key(60);

  static constexpr std::uint64_t begins_sequence = 1;  ///< One of `flags`.
};

struct Track {
  static constexpr auto uuid = number_key(1);
  static constexpr auto name = bytes_key(2);
  static constexpr auto parent = number_key(5);
};

struct Event {
  static constexpr auto annotation = bytes_key(4);
  static constexpr auto type = number_key(9);
  static constexpr auto interned_name = number_key(10);
  static constexpr auto track = number_key(11);
  static constexpr auto name = bytes_key(23);
  static constexpr auto flow_from = fixed_key(47);
  static constexpr auto flow_to = fixed_key(48);

  enum Type : std::uint8_t { begin = 1, end, instant };
};

struct Annotation {
  static constexpr auto interned_name = number_key(1);
  static constexpr auto number = number_key(3);
  static constexpr auto text = bytes_key(6);
};

struct Interned {
  static constexpr auto event_name = bytes_key(2);
  static constexpr auto annotation_name = bytes_key(3);
  // Of each of those.
  static constexpr auto id = number_key(1);
  static constexpr auto name = bytes_key(2);
};

// The rest is what peerlane puts there. Each file is one sequence, and interns these names from 1.

/// The slices within an operation's own, in the order in which it passes them.
enum Phase : std::uint8_t { for_partner = 1, for_own_work, for_partners_work, moving, running };
inline constexpr std::array<std::string_view, 5> phase_names{
    "waiting for partner", "waiting for earlier work", "waiting for partner's earlier work",
    "moving", "running"};

enum class Detail : std::uint8_t { bytes = 1, route, error, waits_for };
inline constexpr std::array<std::string_view, 4> detail_names{"bytes", "route", "error",
                                                              "waits for"};

/// Set in the id of an arrow whose other end is in a peer's file.
inline constexpr std::uint64_t flow_between_peers = std::uint64_t{1} << 63;

}  // namespace peerlane::perfetto
