#include "tools/cli/trace_reader.hpp"

#include <filesystem>

#include "base/failure.hpp"
#include "runtime/perfetto.hpp"

namespace peerlane::cli {
namespace {

/// Calls `next_byte()`, which is negative at the end.
template <class NextByte>
bool read_varint(std::uint64_t& value, NextByte next_byte) {
  value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const int byte = next_byte();
    if (byte < 0) return false;
    value |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

void append_varint(std::string& bytes, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  bytes += static_cast<char>(value);
}

/// Calls `visit(key, number, bytes, what follows)`. False if the message is malformed, or that says
/// so.
template <class Visit>
bool for_each_field(std::string_view message, Visit visit) {
  const auto next_byte = [&]() -> int {
    if (message.empty()) return -1;
    const auto byte = static_cast<unsigned char>(message.front());
    message.remove_prefix(1);
    return byte;
  };
  while (!message.empty()) {
    std::uint64_t key = 0;
    std::uint64_t number = sizeof number;
    if (!read_varint(key, next_byte) || key % 8 > 2) return false;
    if (key % 8 != 1 && !read_varint(number, next_byte)) return false;
    const std::uint64_t length = key % 8 == 0 ? 0 : number;
    if (length > message.size()) return false;
    const std::string_view bytes = message.substr(0, length);
    if (key % 8 == 1) bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
    message.remove_prefix(length);
    if (!visit(key, number, bytes, message)) return false;
  }
  return true;
}

bool parse_event(std::string_view event, TracePacket& packet) {
  using perfetto::Event;
  return for_each_field(event, [&](auto key, auto number, auto bytes, auto) {
    if (key == Event::type) packet.type = number;
    if (key == Event::track) packet.track = number;
    if (key == Event::name) packet.name = bytes;
    if (key == Event::interned_name) packet.phase = number;
    if (key == Event::flow_from) packet.flow_from = number;
    if (key == Event::flow_to) packet.flow_to = number;
    return packet.phase <= perfetto::phase_names.size();
  });
}

bool parse_track(std::string_view track, TracePacket& packet) {
  packet.is_top_track = true;
  return for_each_field(track, [&](auto key, auto, auto bytes, auto) {
    if (key == perfetto::Track::name) packet.name = bytes;
    if (key == perfetto::Track::parent) packet.is_top_track = false;
    return true;
  });
}

bool parse(std::string_view whole, TracePacket& packet) {
  using perfetto::Packet;
  packet = {};
  packet.rest = whole;
  return for_each_field(whole, [&](auto key, auto number, std::string_view bytes, auto rest) {
    switch (key) {
      case Packet::timestamp:
        packet.time = number;
        packet.rest = rest;
        return packet.sequence == 0 && number >> 63 == 0;  // It comes first.
      case Packet::sequence: packet.sequence = number; return true;
      case Packet::flags: return true;
      case Packet::interned:
        return packet.begins_sequence = bytes.find(perfetto::phase_names[0]) != bytes.npos;
      case Packet::event: return parse_event(bytes, packet);
      case Packet::track: return parse_track(bytes, packet);
      default: return false;
    }
  });
}

}  // namespace

TraceReader::TraceReader(std::string path) : path_(std::move(path)) {
  if (std::error_code unknown; std::filesystem::is_regular_file(path_, unknown))
    file_.open(path_, std::ios::binary);
  if (!file_.is_open())
    raise(Errc::not_found, "{} is no file that can be read; check the path", quote(path_));
}

bool TraceReader::next(TracePacket& packet) {
  const bool is_first = count_ == 0;
  if (!read_bytes()) {
    if (is_first) refuse();
    return false;
  }
  if (!parse(bytes_, packet) || (is_first && !packet.begins_sequence)) refuse();
  ++count_;
  return true;
}

bool TraceReader::read_bytes() {
  constexpr std::uint64_t longest_packet = 16 << 10;
  std::streambuf& source = *file_.rdbuf();
  const int key = source.sbumpc();
  if (key < 0) return false;
  if (key != perfetto::Trace::packet) refuse();
  std::uint64_t length = 0;
  is_cut_off_ = !read_varint(length, [&] { return source.sbumpc(); });
  if (is_cut_off_) return false;
  if (length > longest_packet) refuse();
  bytes_.resize(length);
  is_cut_off_ = source.sgetn(bytes_.data(), std::ssize(bytes_)) != std::ssize(bytes_);
  return !is_cut_off_;
}

void TraceReader::refuse() const {
  if (count_ == 0)
    raise(Errc::invalid_argument, "{} is no timeline of peerlane's; give what PEERLANE_TRACE wrote",
          quote(path_));
  raise(Errc::invalid_argument, "{} is damaged after {} packets; if it is being written, try again",
        quote(path_), count_);
}

void write_packet(std::ostream& file, const TracePacket& packet) {
  std::string time;
  if (packet.time != 0) append_varint(time += char{perfetto::Packet::timestamp}, packet.time);
  std::string head(1, perfetto::Trace::packet);
  append_varint(head, time.size() + packet.rest.size());
  file << head << time << packet.rest;
}

}  // namespace peerlane::cli
