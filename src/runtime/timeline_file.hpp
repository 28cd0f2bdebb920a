#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.hpp"
#include "base/descriptor.hpp"

namespace peerlane::runtime {

/// One operation, as the timeline shows it.
struct Slice {
  /// What its name begins with. That of `other` is its label alone.
  enum class Verb : std::uint8_t { other, launch, send, receive, copy_from, copy_to };

  /// A device has a group of rows for each `Side`.
  static constexpr std::size_t groups = 3;
  static constexpr std::uint8_t no_route = 0xff;
  static constexpr std::size_t longest_text = 1024;

  Time posted;
  /// When it had its partner, when the work before it had finished, and when that before its
  /// partner had too. In that order, and `never` for what has not happened.
  std::array<Time, 3> passed;
  Time ended;  ///< `never` if it is unfinished.
  std::uint64_t id;
  std::uint64_t bytes;
  std::uint64_t flow;   ///< What it shares with its partner alone; or 0.
  std::uint32_t row;    ///< No two slices of a row overlap, and a row stays in its group.
  std::uint16_t group;  ///< `groups` times its device, plus its side.
  /// Its label is a kernel's or a peer's name. Its note is its error, or what it still waits for.
  std::uint16_t label_bytes;
  std::uint16_t note_bytes;
  Verb verb;
  std::uint8_t route;
};

struct Slices {
  explicit Slices(std::size_t max) : room(max) {}

  [[nodiscard]] std::span<const Slice> all() const noexcept { return {room.data(), count}; }
  void clear() noexcept { count = 0, texts.clear(), left_out = 0; }

  std::vector<Slice> room;
  std::size_t count = 0;
  std::string texts;           ///< The label and the note of each, in order.
  std::uint64_t left_out = 0;  ///< For lack of room, after these.
};

/// Writes slices in Perfetto's format. The file is valid wherever it is cut off.
class TimelineFile {
 public:
  /// Takes `path`, or if that exists the first of `STEM.1.EXT`, `STEM.2.EXT`... that does not.
  /// `devices` are the names of their tracks.
  TimelineFile(std::string_view path, std::string_view title,
               const std::vector<std::string>& devices);

  [[nodiscard]] const std::string& path() const noexcept { return path_; }

  /// `unfinished` take the place of those of the last call. Throws `unavailable`.
  void write(const Slices& finished, const Slices& unfinished, Time now);

 private:
  class Encoder;
  struct ShortField {
    std::array<char, 16> bytes;
    std::size_t size;
  };

  [[nodiscard]] std::uint64_t track(std::uint64_t index) const noexcept;
  void put_header(std::string_view title);
  void put_track(std::uint64_t index, std::optional<std::uint64_t> parent, std::string_view name);
  /// Describes its row's track, unless it has.
  void put_row(const Slice& slice);
  void put_new_row(const Slice& slice);
  void put_slices(const Slices& slices, bool are_final);
  void put_slice(const Slice& slice, const char* texts);
  void put_instant(Time time, std::string_view name);
  [[nodiscard]] std::string_view encoded() const noexcept { return {buffer_.data(), used_}; }
  /// Makes room for one more slice or track.
  void reserve();
  /// Moves the buffer into the file for good, in place of the tail.
  void commit();
  void write_at(std::uint64_t offset, std::string_view bytes) const;

  std::string path_;
  Descriptor file_;
  const std::uint32_t sequence_;  ///< Random, so that files can be joined.
  const std::chrono::nanoseconds to_unix_time_;
  const std::size_t devices_;
  const std::uint64_t encoded_sequence_;
  std::vector<std::uint64_t> encoded_tracks_;  ///< By row; 0 until it is described.
  std::vector<ShortField> encoded_routes_;     ///< As annotations.
  std::vector<char> buffer_;
  std::size_t used_ = 0;
  std::uint64_t committed_ = 0;
  std::string tail_;  ///< The unfinished slices, which follow that.
};

}  // namespace peerlane::runtime
