#include "transfer/peer/layout.hpp"

#include <algorithm>

#include "transfer/peer/frame.hpp"
#include "views/views.hpp"

namespace peerlane::transfer {
namespace {

/// A place is the index of a segment, above so many bits of an offset in it.
constexpr unsigned offset_bits = 48;
constexpr std::uint64_t max_segments = std::uint64_t{1} << (64 - offset_bits);
/// In place of a rank: the rest is a place, a block's size, a count, and so many indices of 32
/// bits.
constexpr std::uint64_t of_blocks = ~std::uint64_t{0};
constexpr std::size_t words_before_indices = 6;

std::uint64_t place_of(Address address, std::span<const memory::Registration> segments) {
  const auto after =
      std::partition_point(segments.begin() + 1, segments.end(),
                           [&](const auto& each) { return each.extent.begin <= address; });
  const auto index = static_cast<std::uint64_t>(after - segments.begin() - 1);
  return index << offset_bits | (address - segments[index].extent.begin);
}

}  // namespace

std::optional<std::string> encode_layout(const Pattern& pattern,
                                         std::span<const memory::Registration> segments,
                                         std::uint64_t max_bytes) {
  const auto text_of = [](const std::vector<std::uint64_t>& words) {
    return std::string_view(reinterpret_cast<const char*>(words.data()), 8 * words.size());
  };
  const std::uint64_t blocks = pattern.places.size();
  if (pattern.of_blocks && segments.size() == 1 && pattern.place_bounds.end >> 32 == 0 &&
      8 * words_before_indices + 4 * blocks <= max_bytes) {
    const std::vector<std::uint32_t> indices(pattern.places.begin(), pattern.places.end());
    return std::string(text_of({1, of_blocks, segments[0].id, place_of(pattern.origin, segments),
                                pattern.unit, blocks}))
        .append(reinterpret_cast<const char*>(indices.data()), 4 * blocks);
  }
  const std::size_t pairs = pattern.is_table() ? pattern.runs() : 1 + pattern.dimensions.size();
  const std::size_t count = 2 + segments.size() + 2 * pairs;
  if (segments.size() > max_segments) return {};
  // A table may list a long run as several equal ones, which its reader would rather keep.
  const bool joins = 8 * count > max_bytes;
  std::vector<std::uint64_t> words{segments.size(), pattern.dimensions.size()};
  words.reserve(std::min(count, max_bytes / 8));
  for (const memory::Registration& segment : segments) words.push_back(segment.id);
  if (!pattern.is_table())
    words.insert(words.end(), {place_of(pattern.origin, segments), pattern.run_bytes});
  for (const Dimension& each : pattern.dimensions)
    words.insert(words.end(), {each.count, static_cast<std::uint64_t>(each.stride)});
  for (std::size_t run = 0; run < pattern.places.size() && 8 * words.size() <= max_bytes; ++run) {
    const std::uint64_t place =
        place_of(pattern.origin + pattern.places[run] * pattern.unit, segments);
    if (!joins || run == 0 || words.end()[-2] + words.back() != place)
      words.insert(words.end(), {place, 0});
    words.back() +=
        pattern.run_bytes != 0 ? pattern.run_bytes : pattern.starts[run + 1] - pattern.starts[run];
  }
  if (8 * words.size() > max_bytes) return {};
  return std::string(text_of(words));
}

Layout::Layout(std::string_view encoded) {
  const auto read = [&](auto& numbers, std::size_t count, std::size_t offset) {
    numbers.resize(count);
    encoded.copy(reinterpret_cast<char*>(numbers.data()), count * sizeof numbers[0], offset);
  };
  read(words_, words_before_indices, 0);
  if (const std::size_t head = bytes(); words_[0] == 1 && words_[1] == of_blocks &&
                                        encoded.size() > head &&
                                        words_[5] == (encoded.size() - head) / 4) {
    read(indices_, words_[5], head);
    return;
  }
  read(words_, encoded.size() / 8, 0);
  const bool has_pairs = encoded.size() % 8 == 0 && words_.size() >= 5 && words_[0] > 0 &&
                         words_[0] <= std::min(words_.size() - 4, max_segments) &&
                         (words_.size() - words_[0]) % 2 == 0;
  require_frame(has_pairs && (words_[1] == 0 || words_[1] == (words_.size() - 4 - words_[0]) / 2),
                "a layout of {} bytes", encoded.size());
}

Selection Layout::within(std::span<const Extent> segments) const {
  const std::span<const std::uint64_t> pairs = std::span(words_).subspan(2 + words_[0]);
  const auto segment_of = [&](std::uint64_t place) {
    require_frame(place >> offset_bits < segments.size(), "a place in no segment");
    return segments[place >> offset_bits];
  };
  const auto offset_of = [](std::uint64_t place) { return place & ((1ULL << offset_bits) - 1); };

  Selection view;
  const Failure refusal = attempt([&] {
    if (words_[1] == of_blocks) {
      const Selection all{segment_of(pairs[0])};
      const std::uint64_t origin = offset_of(pairs[0]);
      view = blocks_view(part_of(all, origin, all.size() - origin), pairs[1],
                         {indices_.begin(), indices_.end()}, indices_.size());
      return;
    }
    if (words_[1] > 0) {
      std::vector<std::uint64_t> shape;
      std::vector<std::int64_t> strides;
      for (std::size_t at = pairs.size() - 2; at > 0; at -= 2) {
        shape.push_back(pairs[at]);
        strides.push_back(static_cast<std::int64_t>(pairs[at + 1]));
      }
      view = strided_view({segment_of(pairs[0])}, shape, strides, pairs[1], offset_of(pairs[0]), 0);
      return;
    }
    ViewBuilder builder(pairs.size());
    for (std::size_t at = 0; at < pairs.size(); at += 2)
      builder.add(part_of({segment_of(pairs[at])}, offset_of(pairs[at]), pairs[at + 1]), false);
    view = std::move(builder).finish();
  });
  require_frame(!refusal, "a layout: {}", refusal ? refusal->what() : "");
  return view;
}

std::string encode_view(const Selection& view) {
  std::string encoded(reinterpret_cast<const char*>(&view.range), sizeof view.range);
  if (!view.pattern) return encoded;
  const memory::Registration exposure;
  const auto layout =
      encode_layout(*view.pattern, {&exposure, 1}, Frame::longest_view - encoded.size());
  if (!layout)
    raise(Errc::resource_limit, "the Remote has {} pieces, which take more than {} bytes; split it",
          view.pattern->runs(), Frame::longest_view);
  return encoded + *layout;
}

Selection decode_view(std::string_view encoded, std::uint64_t size) {
  Selection view{{0, size}};
  const Failure refusal = attempt([&] {
    Extent range;
    require_frame(encoded.copy(reinterpret_cast<char*>(&range), sizeof range) == sizeof range,
                  "a short view");
    if (encoded.size() > sizeof range)
      view = Layout(encoded.substr(sizeof range)).within({&view.range, 1});
    view = part_of(view, range.begin, range.size());
  });
  if (refusal)
    raise(Errc::invalid_argument,
          "the access is not within the exposure's {} bytes; make its views from the Remote", size);
  return view;
}

Selection part_of(const Selection& whole, std::uint64_t offset, std::uint64_t bytes) {
  require_frame(offset <= whole.size() && bytes <= whole.size() - offset, "{} bytes at {} of {}",
                bytes, offset, whole.size());
  return whole.part(offset, bytes);
}

}  // namespace peerlane::transfer
