#include "runtime/timeline_file.hpp"

#include <fcntl.h>
#include <peerlane/status.hpp>
#include <peerlane/transfer.hpp>

#include <charconv>
#include <cstring>
#include <filesystem>
#include <random>

#include "base/failure.hpp"
#include "runtime/perfetto.hpp"

namespace peerlane::runtime {
namespace {

using perfetto::Annotation;
using perfetto::Detail;
using perfetto::Event;
using perfetto::Packet;

constexpr std::size_t write_bytes = 1 << 20;
constexpr std::size_t longest_slice = 2 * Slice::longest_text + 1024;

/// A varint may be longer than it need be. This one has 8 bytes for the low 56 bits, and no end.
constexpr std::uint64_t spread(std::uint64_t bits) {
  bits = (bits & 0xfffffff) | (bits << 4 & 0x0fffffff00000000);
  bits = (bits & 0x00003fff00003fff) | (bits << 2 & 0x3fff00003fff0000);
  return (bits & 0x007f007f007f007f) | (bits << 1 & 0x7f007f007f007f00) | 0x8080808080808080;
}

constexpr std::uint64_t encode_track(std::uint64_t uuid) {
  return spread(uuid) & ~(std::uint64_t{1} << 63);
}

Descriptor create_numbered(std::string& path) {
  const std::filesystem::path wanted = path;
  std::error_code unknown;
  if (!wanted.has_filename() || path.find('\0') != std::string::npos ||
      (exists(wanted, unknown) && !is_regular_file(wanted, unknown)))
    raise(Errc::invalid_argument, "{} cannot take a timeline; name a regular file", quote(path));
  for (std::uint64_t number = 1;; ++number) {
    Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (file) return file;
    if (const int reason = errno; reason != EEXIST)
      raise(reason == ENOENT ? Errc::not_found : Errc::unavailable,
            "cannot create {}: {}; name a file in a folder that can be written", quote(path),
            std::generic_category().message(reason));
    path = std::filesystem::path(wanted).replace_extension(
        fmt::format(".{}{}", number, wanted.extension().string()));
  }
}

/// The best of a few readings, since the thread may lose its core within one.
std::chrono::nanoseconds unix_time_of_clocks_epoch() {
  std::chrono::nanoseconds best = std::chrono::nanoseconds::min();
  for (int i = 0; i < 4; ++i) {
    const auto unix_time = std::chrono::system_clock::now().time_since_epoch();
    best = std::max(best, unix_time - Clock::now().time_since_epoch());
  }
  return best;
}

}  // namespace

/// Appends packets to the buffer, which must have room. A flood of operations makes millions a
/// second, so what is common has fixed lengths and takes no branch.
class TimelineFile::Encoder {
 public:
  /// `track` is that of its events, from `encode_track`.
  explicit Encoder(TimelineFile& file, std::uint64_t track = 0)
      : file_(file),
        next_(file.buffer_.data() + file.used_),
        to_unix_time_(file.to_unix_time_),
        sequence_(file.encoded_sequence_),
        track_(track) {}
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  ~Encoder() { file_.used_ = static_cast<std::size_t>(next_ - file_.buffer_.data()); }

  /// For the events that follow.
  void set_time(Time time) {
    const auto unix_time =
        static_cast<std::uint64_t>((time.time_since_epoch() + to_unix_time_).count());
    time_ = spread(unix_time);
    time_top_ = static_cast<std::uint8_t>(unix_time >> 56);
  }

  void number(std::uint32_t key, std::uint64_t value) { varint(key), varint(value); }
  void fixed(std::uint32_t key, std::uint64_t value) { varint(key), raw(value); }
  void text(std::uint32_t key, std::string_view value) { number(key, value.size()), append(value); }
  void append(std::string_view bytes) {
    std::memcpy(next_, bytes.data(), bytes.size());
    next_ += bytes.size();
  }
  void append(const ShortField& field) {
    std::memcpy(next_, field.bytes.data(), field.bytes.size());
    next_ += field.size;
  }
  void append(std::uint64_t digits) { next_ = std::to_chars(next_, next_ + 20, digits).ptr; }

  /// A field of under 16 KiB, whose bytes `fill` appends.
  template <class Fill>
  void nested(std::uint32_t key, Fill fill) {
    varint(key);
    char* const length = std::exchange(next_, next_ + 2);
    fill();
    const auto bytes = static_cast<std::size_t>(next_ - length - 2);
    length[0] = static_cast<char>(bytes | 0x80);
    length[1] = static_cast<char>(bytes >> 7);
  }

  template <class Fill>
  void packet(Fill fill) {
    nested(perfetto::Trace::packet, [&] { sequence(), fill(); });
  }

  template <class Fill>
  void event(Event::Type type, Fill fill) {
    nested(perfetto::Trace::packet, [&] {
      time(), sequence();
      nested(Packet::event, [&] { place(type), fill(); });
    });
  }

  void begin(perfetto::Phase phase) {
    short_event(Event::begin, 2);
    number(Event::interned_name, phase);
  }
  void end() { short_event(Event::end, 0); }

  void detail(Detail name, std::uint64_t value) {
    nested(Event::annotation, [&] { detail_name(name), number(Annotation::number, value); });
  }
  void detail(Detail name, std::string_view value) {
    nested(Event::annotation, [&] { detail_name(name), text(Annotation::text, value); });
  }

 private:
  void varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) *next_++ = static_cast<char>(value | 0x80);
    *next_++ = static_cast<char>(value);
  }
  /// Writes 8 bytes, and keeps `count`.
  void raw(std::uint64_t bytes, std::size_t count = 8) {
    std::memcpy(next_, &bytes, sizeof bytes);
    next_ += count;
  }

  void time() { varint(Packet::timestamp), raw(time_), *next_++ = static_cast<char>(time_top_); }
  void sequence() { raw(Packet::sequence | sequence_ << 8, 6); }
  void place(Event::Type type) {
    raw(Event::type | std::uint32_t{type} << 8 | Event::track << 16, 3), raw(track_);
  }
  void detail_name(Detail name) {
    number(Annotation::interned_name, static_cast<std::uint8_t>(name));
  }

  /// `more` bytes of it must follow.
  void short_event(Event::Type type, std::uint32_t more) {
    constexpr std::uint32_t head_bytes = 10 + 6 + 2;
    constexpr std::uint32_t place_bytes = 11;
    raw(perfetto::Trace::packet | (head_bytes + place_bytes + more) << 8, 2);
    time();
    raw(Packet::sequence | sequence_ << 8 | std::uint64_t{Packet::event} << 48 |
        std::uint64_t{place_bytes + more} << 56);
    place(type);
  }

  TimelineFile& file_;
  char* next_;
  const std::chrono::nanoseconds to_unix_time_;
  const std::uint64_t sequence_;
  const std::uint64_t track_;
  std::uint64_t time_ = 0;
  std::uint8_t time_top_ = 0;
};

TimelineFile::TimelineFile(std::string_view path, std::string_view title,
                           const std::vector<std::string>& devices)
    : path_(path),
      file_(create_numbered(path_)),
      sequence_(std::max(std::random_device()(), 2U)),
      to_unix_time_(unix_time_of_clocks_epoch()),
      devices_(devices.size()),
      encoded_sequence_(spread(sequence_) & 0x7fffffffff) {
  reserve();
  for (int route = 0; route <= static_cast<int>(Route::ucx); ++route) {
    Encoder(*this).detail(Detail::route, to_string(static_cast<Route>(route)));
    ShortField& field = encoded_routes_.emplace_back();
    field.size = encoded().copy(field.bytes.data(), field.bytes.size());
    used_ = 0;
  }
  put_header(title);
  for (std::size_t i = 0; i < devices.size(); ++i) put_track(1 + i, 0, devices[i]);
  commit();
}

// Track 0 is the runtime's. Those of its devices follow, and then the rows.
std::uint64_t TimelineFile::track(std::uint64_t index) const noexcept {
  return (std::uint64_t{sequence_} << 24) + index;
}

void TimelineFile::put_header(std::string_view title) {
  using perfetto::Interned;
  reserve();
  {
    Encoder out(*this);
    const auto intern = [&](std::uint32_t key, const auto& names) {
      for (std::uint64_t id = 0; const std::string_view name : names)
        out.nested(key, [&] { out.number(Interned::id, ++id), out.text(Interned::name, name); });
    };
    out.packet([&] {
      out.number(Packet::flags, Packet::begins_sequence);
      out.nested(Packet::interned, [&] {
        intern(Interned::event_name, perfetto::phase_names);
        intern(Interned::annotation_name, perfetto::detail_names);
      });
    });
  }
  put_track(0, {}, title);
}

void TimelineFile::put_track(std::uint64_t index, std::optional<std::uint64_t> parent,
                             std::string_view name) {
  reserve();
  Encoder out(*this);
  out.packet([&] {
    out.nested(Packet::track, [&] {
      out.number(perfetto::Track::uuid, track(index));
      if (parent) out.number(perfetto::Track::parent, track(*parent));
      out.text(perfetto::Track::name, name.substr(0, Slice::longest_text));
    });
  });
}

inline void TimelineFile::put_row(const Slice& slice) {
  if (slice.row >= encoded_tracks_.size() || encoded_tracks_[slice.row] == 0) put_new_row(slice);
}

// Perfetto shows tracks of one name and one parent as one.
[[gnu::noinline]] void TimelineFile::put_new_row(const Slice& slice) {
  constexpr std::array<std::string_view, Slice::groups> names{"work", "sends", "receives"};
  const std::uint64_t index = 1 + devices_ + slice.row;
  if (slice.row >= encoded_tracks_.size()) encoded_tracks_.resize(slice.row + 1);
  encoded_tracks_[slice.row] = encode_track(track(index));
  put_track(index, 1 + slice.group / Slice::groups, names[slice.group % Slice::groups]);
}

[[gnu::flatten]] void TimelineFile::put_slices(const Slices& slices, bool are_final) {
  for (const char* texts = slices.texts.data(); const Slice& slice : slices.all()) {
    put_row(slice);
    reserve();
    put_slice(slice, texts);
    texts += slice.label_bytes + slice.note_bytes;
    if (are_final && used_ >= write_bytes) commit();
  }
}

inline void TimelineFile::put_slice(const Slice& slice, const char* texts) {
  using Verb = Slice::Verb;
  const std::string_view label(texts, slice.label_bytes);
  const std::string_view note(texts + label.size(), slice.note_bytes);
  const auto side = static_cast<Side>(slice.group % Slice::groups);
  Encoder out(*this, encoded_tracks_[slice.row]);
  const auto name_half = [&](std::string_view verb, std::string_view toward) {
    out.append(verb), out.append(slice.id);
    if (!label.empty()) out.append(toward), out.append(label), out.append("'");
  };
  const auto name = [&] {
    switch (slice.verb) {
      case Verb::other: return out.append(label);
      case Verb::launch: return out.append("launch of "), out.append(label);
      case Verb::send: return name_half("send ", " to '");
      case Verb::receive: return name_half("receive ", " from '");
      case Verb::copy_from: return out.append("copy from a buffer");
      case Verb::copy_to: return out.append("copy to a buffer");
    }
  };

  out.set_time(slice.posted);
  out.event(Event::begin, [&] {
    out.nested(Event::name, name);
    if (slice.bytes != 0) out.detail(Detail::bytes, slice.bytes);
    if (slice.route != Slice::no_route) out.append(encoded_routes_[slice.route]);
    if (!note.empty()) out.detail(slice.ended == never ? Detail::waits_for : Detail::error, note);
    if (slice.flow != 0 && side == Side::send) out.fixed(Event::flow_from, slice.flow);
  });
  Time since = slice.posted;
  for (std::uint8_t phase = perfetto::for_partner; const Time passed : slice.passed) {
    if (const Time until = std::min(passed, slice.ended); until > since) {
      out.begin(perfetto::Phase{phase});
      if (until == never) return;
      out.set_time(since = until);
      out.end();
    }
    if (passed == never) return out.end();
    ++phase;
  }
  // Perfetto draws an arrow forward in time, and a receive may be posted before its send.
  if (slice.flow != 0 && side == Side::receive) {
    out.event(Event::begin, [&] {
      out.number(Event::interned_name, perfetto::moving);
      out.fixed(Event::flow_to, slice.flow);
    });
  } else {
    const bool moves = side != Side::none || slice.bytes != 0;
    out.begin(moves ? perfetto::moving : perfetto::running);
  }
  if (slice.ended == never) return;
  out.set_time(slice.ended);
  out.end(), out.end();
}

void TimelineFile::put_instant(Time time, std::string_view name) {
  reserve();
  Encoder out(*this, encode_track(track(0)));
  out.set_time(time);
  out.event(Event::instant, [&] { out.text(Event::name, name); });
}

void TimelineFile::write(const Slices& finished, const Slices& unfinished, Time now) {
  for (const Slice& slice : unfinished.all()) put_row(slice);  // These packets must stay.
  put_slices(finished, true);
  if (finished.left_out > 0)
    put_instant(now, fmt::format("{} operations were left out", finished.left_out));
  if (used_ > 0) commit();

  // While all is stuck only the last packet changes, so a kill then finds the tail in place.
  put_slices(unfinished, false);
  if (encoded() != tail_) {
    std::string tail(encoded());
    used_ = 0;
    commit();
    write_at(committed_, tail_ = std::move(tail));
  }
  used_ = 0;
  if (tail_.empty()) return;
  put_instant(now, "last look at the unfinished operations");
  write_at(committed_ + tail_.size(), encoded());
  used_ = 0;
}

void TimelineFile::reserve() {
  if (buffer_.size() - used_ < longest_slice) buffer_.resize(used_ + write_bytes + longest_slice);
}

// The tail goes first: what was left of it behind a write that is cut short would be no packet.
[[gnu::noinline]] void TimelineFile::commit() {
  if (!std::exchange(tail_, {}).empty() &&
      ftruncate(file_.get(), static_cast<off_t>(committed_)) != 0)
    raise(Errc::unavailable, "cannot shorten {}: {}", quote(path_),
          std::generic_category().message(errno));
  // Large writes into blocks that exist cost ext4 far less. If this fails, so may the write.
  if (used_ >= write_bytes / 4)
    fallocate(file_.get(), FALLOC_FL_KEEP_SIZE, static_cast<off_t>(committed_),
              static_cast<off_t>(used_));
  write_at(committed_, encoded());
  committed_ += std::exchange(used_, 0);
}

void TimelineFile::write_at(std::uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (const int reason = errno; count < 0)
      raise(Errc::unavailable, "cannot write {}: {}; the timeline ends there", quote(path_),
            std::generic_category().message(reason));
    offset += static_cast<std::uint64_t>(count);
    bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

}  // namespace peerlane::runtime
