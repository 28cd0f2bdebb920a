#include "base/layout.hpp"

#include "base/failure.hpp"

namespace peerlane {
namespace detail {

Layout::Layout(Extent parent, std::span<const std::uint64_t> shape,
               std::span<const std::int64_t> strides, std::uint64_t element_bytes,
               std::uint64_t origin)
    : origin_(parent.begin + origin), size_(element_bytes), run_bytes_(element_bytes) {
  if (shape.size() != strides.size() || shape.size() > max_rank || element_bytes == 0) {
    raise(Errc::invalid_argument,
          "it has {} sizes, {} strides and elements of {} bytes; give a stride for each of at most "
          "{} sizes, and elements of a byte or more",
          shape.size(), strides.size(), element_bytes, max_rank);
  }
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) {
    size_ = run_bytes_ = 0;
    bounds_ = {parent.begin, parent.begin};
    return;
  }

  std::int64_t low = 0;
  std::int64_t high = 0;
  bool overflows = __builtin_add_overflow(origin, 0, &low) ||
                   __builtin_add_overflow(origin, element_bytes, &high);
  for (std::size_t i = shape.size(); i-- > 0 && !overflows;) {
    std::int64_t reach = 0;
    std::int64_t& end = strides[i] < 0 ? low : high;
    overflows = __builtin_mul_overflow(shape[i] - 1, strides[i], &reach) ||
                __builtin_add_overflow(end, reach, &end) ||
                __builtin_mul_overflow(size_, shape[i], &size_) || size_ >> 62 != 0;
    if (shape[i] == 1) continue;
    const auto stride =
        static_cast<std::uint64_t>(strides[i]);  // Products wrap alike in either sign.
    if (outer_.empty() && stride == run_bytes_) {
      run_bytes_ *= shape[i];
    } else if (!outer_.empty() &&
               stride == static_cast<std::uint64_t>(outer_.back().stride) * outer_.back().count) {
      outer_.back().count *= shape[i];
    } else {
      outer_.push_back({shape[i], strides[i]});
    }
  }
  if (overflows)
    raise(Errc::invalid_argument,
          "its size or its reach overflows; check the shape and the strides");
  if (low < 0 || static_cast<std::uint64_t>(high) > parent.size()) {
    raise(Errc::invalid_argument,
          "it reaches from byte {} to {} of a buffer of {}; strides and the origin count bytes",
          low, high, parent.size());
  }
  bounds_ = {parent.begin + static_cast<std::uint64_t>(low),
             parent.begin + static_cast<std::uint64_t>(high)};
}

Rows Layout::first_rows(Extent range) const {
  const std::uint64_t within = range.begin % run_bytes_;
  const std::uint64_t run = range.begin / run_bytes_;
  Address begin = origin_ + within;
  for (std::uint64_t rest = run; const Dimension& dimension : outer_) {
    begin += rest % dimension.count * static_cast<std::uint64_t>(dimension.stride);
    rest /= dimension.count;
  }
  const std::uint64_t width = std::min(run_bytes_ - within, range.size());
  // The driver takes only pitches that are positive, at least a row wide, and of 31 bits.
  const auto pitch = outer_.empty() ? 0 : static_cast<std::uint64_t>(outer_[0].stride);
  if (width < run_bytes_ || pitch < width || pitch >> 31 != 0) return {begin, width, width};
  return {begin, width, pitch,
          std::min(outer_[0].count - run % outer_[0].count, range.size() / width)};
}

}  // namespace detail

bool coalesce(std::vector<Extent>& extents) {
  std::sort(extents.begin(), extents.end(), [](Extent a, Extent b) { return a.begin < b.begin; });
  bool shared = false;
  std::size_t kept = 0;
  for (const Extent extent : extents) {
    if (kept == 0 || extents[kept - 1].end < extent.begin) {
      extents[kept++] = extent;
      continue;
    }
    shared |= extent.begin < extents[kept - 1].end;
    extents[kept - 1].end = std::max(extents[kept - 1].end, extent.end);
  }
  extents.resize(kept);
  return shared;
}

}  // namespace peerlane
