#pragma once

#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>

namespace peerlane::cli {

/// What `peerlane trace` needs of one packet. The views last until the next is read.
struct TracePacket {
  std::uint64_t sequence = 0;
  std::uint64_t time = 0;  ///< 0 if it is no event.
  std::string_view rest;   ///< All its fields but the time.
  bool begins_sequence = false;

  // Of an event, or of the description of a track.
  std::uint64_t track = 0;
  std::string_view name;
  bool is_top_track = false;
  std::uint64_t type = 0;
  std::uint64_t phase = 0;
  std::uint64_t flow_from = 0;
  std::uint64_t flow_to = 0;
};

/// Reads a timeline of peerlane's, or several that have been merged, a packet at a time.
class TraceReader {
 public:
  /// Throws `not_found`.
  explicit TraceReader(std::string path);

  /// False at the end, or at a packet that is cut off. Throws `invalid_argument` for any other
  /// file.
  bool next(TracePacket& packet);
  [[nodiscard]] bool is_cut_off() const noexcept { return is_cut_off_; }

 private:
  bool read_bytes();
  [[noreturn]] void refuse() const;

  const std::string path_;
  std::ifstream file_;
  std::string bytes_;
  std::uint64_t count_ = 0;
  bool is_cut_off_ = false;
};

/// Writes it as it was read, but for its `time`.
void write_packet(std::ostream& file, const TracePacket& packet);

}  // namespace peerlane::cli
