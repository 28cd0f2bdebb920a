#include "views/views.hpp"

#include <numeric>

#include "base/failure.hpp"
#include "base/wide.hpp"

namespace peerlane {
namespace {

/// No memory is this large, so sums of sizes cannot overflow.
constexpr std::uint64_t too_large = std::uint64_t{1} << 62;

Selection whole(std::shared_ptr<Pattern> pattern) {
  pattern->alignment |= pattern->origin | pattern->run_bytes;
  for (const Dimension dimension : pattern->dimensions)
    pattern->alignment |= static_cast<std::uint64_t>(dimension.stride);
  const std::uint64_t size = pattern->size;
  return {{0, size}, std::move(pattern)};
}

bool is_one_allocation(const Selection& view) {
  return !view.pattern || !view.pattern->is_table() || view.pattern->of_blocks;
}

/// `view` was made as if `parent.range` were addresses.
Selection within(const Selection& parent, Selection view, std::uint64_t piece_limit) {
  if (!parent.pattern) return view;
  if (!view.pattern) return {view.range, parent.pattern};
  check_pieces(view.runs(), piece_limit);
  ViewBuilder builder(piece_limit);
  view.for_each_run([&](Extent run) {
    builder.add({run, parent.pattern}, is_one_allocation(parent));
  });
  return std::move(builder).finish();
}

std::shared_ptr<const Pattern> shifted(const Pattern& pattern, std::uint64_t bytes) {
  return std::shared_ptr<const Pattern>(new Pattern{
      pattern.size, pattern.origin + bytes, pattern.run_bytes, pattern.alignment | bytes,
      pattern.dimensions, pattern.places, pattern.unit, pattern.of_blocks, pattern.place_bounds,
      pattern.starts, pattern.lattice ? shifted(*pattern.lattice, bytes) : nullptr});
}

/// Adds a dimension outside those that it has.
void extend(Pattern& lattice, std::uint64_t count, std::int64_t stride) {
  if (count == 1) return;
  std::vector<Dimension>& dimensions = lattice.dimensions;
  const auto step = static_cast<std::uint64_t>(stride);  // Products wrap alike in either sign.
  if (dimensions.empty() && step == lattice.run_bytes) {
    lattice.run_bytes *= count;
  } else if (!dimensions.empty() && step == static_cast<std::uint64_t>(dimensions.back().stride) *
                                                dimensions.back().count) {
    dimensions.back().count *= count;
  } else {
    dimensions.push_back({count, stride});
  }
}

/// The same bytes as a whole lattice, in a table.
Selection listed(const Selection& view, std::uint64_t piece_limit) {
  const Pattern& lattice = *view.pattern;
  check_pieces(lattice.runs(), piece_limit);
  auto table = std::make_shared<Pattern>();
  table->size = lattice.size;
  table->run_bytes = lattice.run_bytes;
  table->alignment = lattice.alignment;
  table->lattice = view.pattern;
  std::vector<std::uint64_t>& places = table->places;
  places.resize(lattice.runs());
  places[0] = lattice.origin;
  for (std::uint64_t inner = 1; const auto [count, stride] : lattice.dimensions) {
    for (std::uint64_t i = inner; i < inner * count; ++i)
      places[i] = places[i - inner] + static_cast<std::uint64_t>(stride);
    inner *= count;
  }
  return {view.range, std::move(table)};
}

/// A kernel finds equal runs faster than unequal ones, so merging must save a lot to be worth it.
PEERLANE_WIDE bool has_long_runs(const std::vector<std::uint64_t>& indices) {
  constexpr std::size_t stretch = 128;
  std::uint64_t runs = 1;
  for (std::size_t i = 1; i < indices.size() && runs <= indices.size() / 16;) {
    for (const std::size_t end = std::min(i + stretch, indices.size()); i < end; ++i)
      runs += indices[i] != indices[i - 1] + 1 ? 1U : 0U;
  }
  return runs <= indices.size() / 16;
}

/// Bounds that are found far sooner than the least and the greatest; empty unless all are below
/// `count`.
PEERLANE_WIDE Extent loose_bounds(const std::vector<std::uint64_t>& indices, std::uint64_t count) {
  std::uint64_t all = ~std::uint64_t{0};
  std::uint64_t any = 0;
  std::uint64_t signs = 0;  // Without a branch, the loop is vectorised.
#pragma GCC unroll 4
  for (const std::uint64_t index : indices) {
    all &= index;
    any |= index;
    signs |= count - 1 - index;
  }
  return (any | signs) >> 63 == 0 ? Extent{all, std::min(any + 1, count)} : Extent{};
}

/// Returns bounds on them. There is at least one.
Extent check_indices(const std::vector<std::uint64_t>& indices, std::uint64_t block_bytes,
                     std::uint64_t parent_bytes) {
  const std::uint64_t count = parent_bytes / block_bytes;
  const Extent bounds = loose_bounds(indices, count);
  if (bounds.empty()) {
    const auto bad = std::find_if(indices.begin(), indices.end(),
                                  [&](std::uint64_t index) { return index >= count; });
    raise(Errc::invalid_argument,
          "index {} is {}, and a buffer of {} bytes has {} blocks of {}; indices count blocks, "
          "from 0",
          bad - indices.begin(), static_cast<std::int64_t>(*bad), parent_bytes, count, block_bytes);
  }
  if (indices.size() >= too_large / block_bytes)
    raise(Errc::invalid_argument, "the size of {} blocks of {} bytes overflows; name fewer",
          indices.size(), block_bytes);
  return bounds;
}

}  // namespace

void check_pieces(std::uint64_t pieces, std::uint64_t piece_limit) {
  if (pieces <= piece_limit) return;
  raise(Errc::resource_limit,
        "the view has {} pieces or more, and limits.view_pieces is {}; use several views, or raise "
        "that",
        pieces, piece_limit);
}

Extent bounds_of(const Pattern& lattice) {
  Extent bounds{lattice.origin, lattice.origin + lattice.run_bytes};
  for (const auto [count, stride] : lattice.dimensions)
    (stride < 0 ? bounds.begin : bounds.end) += (count - 1) * static_cast<std::uint64_t>(stride);
  return bounds;
}

Selection strided_view(const Selection& parent, std::span<const std::uint64_t> shape,
                       std::span<const std::int64_t> strides, std::uint64_t element_bytes,
                       std::uint64_t origin, std::uint64_t piece_limit) {
  if (shape.size() != strides.size() || element_bytes == 0) {
    raise(Errc::invalid_argument,
          "it has {} sizes, {} strides and elements of {} bytes; give a stride for each size, and "
          "elements of a byte or more",
          shape.size(), strides.size(), element_bytes);
  }
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return parent.part(0, 0);

  auto lattice = std::make_shared<Pattern>();
  lattice->origin = parent.range.begin + origin;
  lattice->size = lattice->run_bytes = element_bytes;
  std::int64_t low = 0;
  std::int64_t high = 0;
  if (__builtin_add_overflow(origin, 0, &low) ||
      __builtin_add_overflow(origin, element_bytes, &high))
    raise(Errc::invalid_argument, "an element of {} bytes at {} overflows; check the origin",
          element_bytes, origin);
  for (std::size_t i = shape.size(); i-- > 0;) {
    std::int64_t reach = 0;
    std::int64_t& end = strides[i] < 0 ? low : high;
    if (__builtin_mul_overflow(shape[i] - 1, strides[i], &reach) ||
        __builtin_add_overflow(end, reach, &end) ||
        __builtin_mul_overflow(lattice->size, shape[i], &lattice->size) ||
        lattice->size >= too_large) {
      raise(
          Errc::invalid_argument,
          "it overflows in dimension {}, of size {} and stride {}; check the shape and the strides",
          i, shape[i], strides[i]);
    }
    extend(*lattice, shape[i], strides[i]);
  }
  if (low < 0 || static_cast<std::uint64_t>(high) > parent.size()) {
    raise(Errc::invalid_argument,
          "it reaches from byte {} to {} of a buffer of {}; strides and the origin count bytes",
          low, high, parent.size());
  }
  if (lattice->dimensions.empty()) return parent.part(origin, lattice->size);
  Selection view = whole(std::move(lattice));
  if (view.pattern->dimensions.size() > Pattern::max_rank) view = listed(view, piece_limit);
  return within(parent, std::move(view), piece_limit);
}

Selection blocks_view(const Selection& parent, std::uint64_t block_bytes,
                      std::vector<std::uint64_t> indices, std::uint64_t piece_limit) {
  if (block_bytes == 0) raise(Errc::invalid_argument, "the blocks have 0 bytes; give 1 or more");
  check_pieces(indices.size(), piece_limit);
  if (indices.empty()) return parent.part(0, 0);
  const Extent bounds = check_indices(indices, block_bytes, parent.size());

  const std::uint64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  const auto uneven = [&](std::uint64_t one, std::uint64_t next) { return next - one != step; };
  if (std::adjacent_find(indices.begin(), indices.end(), uneven) == indices.end()) {
    const std::uint64_t count = indices.size();
    const auto stride = static_cast<std::int64_t>(step * block_bytes);
    return strided_view(parent, {&count, 1}, {&stride, 1}, block_bytes, indices[0] * block_bytes,
                        piece_limit);
  }

  const bool merges = !parent.pattern && has_long_runs(indices);
  auto table = std::make_shared<Pattern>();
  table->size = indices.size() * block_bytes;
  table->origin = parent.range.begin;
  table->unit = table->run_bytes = block_bytes;
  table->of_blocks = true;
  table->place_bounds = bounds;
  table->places = std::move(indices);
  Selection view = whole(std::move(table));
  if (merges) {
    ViewBuilder builder(piece_limit);
    builder.add(view, false);
    return std::move(builder).finish();
  }
  return within(parent, std::move(view), piece_limit);
}

Selection ranges_view(const Selection& parent, std::span<const std::uint64_t> offsets,
                      std::span<const std::uint64_t> sizes, std::uint64_t piece_limit) {
  if (offsets.size() != sizes.size())
    raise(Errc::invalid_argument, "it has {} offsets and {} sizes; give a size for each offset",
          offsets.size(), sizes.size());
  check_pieces(offsets.size(), piece_limit);
  ViewBuilder builder(piece_limit);
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] > parent.size() || sizes[i] > parent.size() - offsets[i])
      raise(Errc::invalid_argument,
            "range {} has {} bytes from offset {}, and the buffer has {}; keep each offset + size "
            "within size()",
            i, static_cast<std::int64_t>(sizes[i]), static_cast<std::int64_t>(offsets[i]),
            parent.size());
    builder.add(parent.part(offsets[i], sizes[i]), is_one_allocation(parent));
  }
  return std::move(builder).finish();
}

Selection placed_in(const Selection& parent, const Selection& view, std::uint64_t piece_limit) {
  if (!view.pattern) return parent.part(view.range.begin, view.size());
  struct Placed {
    Selection parent;
    Extent range;
    Selection result;
  };
  static constexpr char key = 0;
  const Pattern& pattern = *view.pattern;
  const std::lock_guard lock(pattern.kept_mutex);
  const auto last = std::static_pointer_cast<Placed>(
      pattern.keep(&key, [] { return std::make_shared<Placed>(); }));
  if (last->range != view.range || last->parent.range != parent.range ||
      last->parent.pattern != parent.pattern) {
    *last = {parent, view.range,
             within(parent, {view.range, shifted(pattern, parent.range.begin)}, piece_limit)};
  }
  return last->result;
}

void ViewBuilder::add(const Selection& part, bool may_join) {
  if (part.pattern) check_pieces(places_.size() + part.runs() - (may_join ? 1 : 0), piece_limit_);
  if (part.size() >= too_large - starts_.back())
    raise(Errc::invalid_argument, "the size overflows after {} bytes; name fewer", starts_.back());
  part.for_each_run([&](Extent run) {
    const std::size_t count = places_.size();
    if (std::exchange(may_join, false) && count > 0 &&
        places_.back() + (starts_[count] - starts_[count - 1]) == run.begin) {
      starts_.back() += run.size();
    } else {
      places_.push_back(run.begin);
      starts_.push_back(starts_.back() + run.size());
    }
  });
  check_pieces(places_.size(), piece_limit_);
}

Selection ViewBuilder::finish() && {
  const std::uint64_t size = starts_.back();
  if (places_.size() < 2)
    return places_.empty() ? Selection{} : Selection{{places_[0], places_[0] + size}};

  auto table = std::make_shared<Pattern>();
  table->size = size;
  std::uint64_t grain = size;
  for (std::size_t i = 0; i < places_.size(); ++i) {
    table->alignment |= places_[i] | starts_[i + 1];
    if (starts_[i] % grain != 0) grain = std::gcd(grain, starts_[i]);
  }
  if (size / grain > 4 * places_.size() ||
      (size / grain > places_.size() && places_.size() <= 16)) {
    table->places = std::move(places_);
    table->starts = std::move(starts_);
    return whole(std::move(table));
  }
  table->run_bytes = grain;
  table->places.reserve(size / grain);
  for (std::size_t i = 0; i < places_.size(); ++i) {
    for (std::uint64_t at = starts_[i]; at < starts_[i + 1]; at += grain)
      table->places.push_back(places_[i] + (at - starts_[i]));
  }
  return whole(std::move(table));
}

}  // namespace peerlane
