#include "views/area.hpp"

#include <boost/sort/spreadsort/integer_sort.hpp>

namespace peerlane {

bool Area::covers(const Area& other) const {
  if (!bounds.contains(other.bounds)) return false;
  if (!mask) return true;
  if (other.mask) return mask == other.mask || mask->equals(*other.mask);
  return first_in(other.bounds) == other.bounds;
}

Extent first_common(const Area& one, const Area& other, Extent window, std::uint64_t& steps) {
  ++steps;
  if (one.mask && other.mask && one.mask->avoids(*other.mask)) return {};
  for (window = window.within(one.bounds).within(other.bounds);; ++steps) {
    const Extent run = one.first_in(window);
    if (run.empty()) return {};
    const Extent next = other.first_in({run.begin, window.end});
    if (next.empty() || next.begin < run.end) return next.within(run);
    window.begin = next.begin;
  }
}

std::optional<Address> coalesce(std::vector<Extent>& extents) {
  boost::sort::spreadsort::integer_sort(
      extents.begin(), extents.end(),
      [](Extent extent, unsigned bits) { return extent.begin >> bits; },
      [](Extent a, Extent b) { return a.begin < b.begin; });
  std::optional<Address> shared;
  std::size_t kept = 0;
  for (const Extent extent : extents) {
    if (kept == 0 || extents[kept - 1].end < extent.begin) {
      extents[kept++] = extent;
      continue;
    }
    if (extent.begin < extents[kept - 1].end) shared = extent.begin;
    extents[kept - 1].end = std::max(extents[kept - 1].end, extent.end);
  }
  extents.resize(kept);
  return shared;
}

}  // namespace peerlane
