// A scattered view as it crosses to another process: by segments and offsets, without an address.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "memory/registry.hpp"
#include "views/selection.hpp"

namespace peerlane::transfer {

/// `segments` are sorted by address. Nothing if it would be longer than `max_bytes`.
std::optional<std::string> encode_layout(const Pattern& pattern,
                                         std::span<const memory::Registration> segments,
                                         std::uint64_t max_bytes);

/// The other side. It throws `peer_lost` for whatever is not a layout within its segments.
class Layout {
 public:
  explicit Layout(std::string_view encoded);

  [[nodiscard]] std::span<const std::uint64_t> segment_ids() const noexcept {
    return std::span(words_).subspan(2, words_[0]);
  }
  [[nodiscard]] std::uint64_t bytes() const noexcept {
    return 8 * words_.size() + 4 * indices_.size();
  }

  /// The whole pattern, given where each of its segments is mapped.
  [[nodiscard]] Selection within(std::span<const Extent> segments) const;

 private:
  std::vector<std::uint64_t> words_;
  std::vector<std::uint32_t> indices_;  ///< Of blocks.
};

/// A view of an exposure, whose addresses are offsets. Throws `resource_limit` if it is too long
/// for a frame.
std::string encode_view(const Selection& view);
/// Throws `invalid_argument` unless it is a view within `size` bytes.
Selection decode_view(std::string_view encoded, std::uint64_t size);

/// As `Selection::part`, for numbers from the wire. Throws `peer_lost`.
Selection part_of(const Selection& whole, std::uint64_t offset, std::uint64_t bytes);

}  // namespace peerlane::transfer
