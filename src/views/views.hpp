// Makes views, with neighbours merged. One whose bytes lie in order gets no pattern. Pure.
//
// These throw `invalid_argument` unless every byte lies within the parent, and `resource_limit` if
// they would have to list more than `piece_limit` runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "views/selection.hpp"

namespace peerlane {

Selection strided_view(const Selection& parent, std::span<const std::uint64_t> shape,
                       std::span<const std::int64_t> strides, std::uint64_t element_bytes,
                       std::uint64_t origin, std::uint64_t piece_limit);

Selection blocks_view(const Selection& parent, std::uint64_t block_bytes,
                      std::vector<std::uint64_t> indices, std::uint64_t piece_limit);

Selection ranges_view(const Selection& parent, std::span<const std::uint64_t> offsets,
                      std::span<const std::uint64_t> sizes, std::uint64_t piece_limit);

/// `view` was made of offsets from 0, and lies within `parent`'s size. Returns those bytes of
/// `parent`. For the same two as last time it returns the same pattern, whose tables so serve
/// again.
Selection placed_in(const Selection& parent, const Selection& view, std::uint64_t piece_limit);

/// Puts selections one after another.
class ViewBuilder {
 public:
  explicit ViewBuilder(std::uint64_t piece_limit) : piece_limit_(piece_limit) {}

  /// `may_join` says that it lies in the same allocation as the one before.
  void add(const Selection& part, bool may_join);
  [[nodiscard]] Selection finish() &&;

 private:
  std::uint64_t piece_limit_;
  std::vector<std::uint64_t> places_;
  std::vector<std::uint64_t> starts_{0};
};

void check_pieces(std::uint64_t pieces, std::uint64_t piece_limit);

/// From a lattice's lowest byte to its highest.
Extent bounds_of(const Pattern& lattice);

}  // namespace peerlane
