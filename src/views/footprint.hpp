#pragma once

#include <cstdint>
#include <optional>

#include "views/area.hpp"
#include "views/selection.hpp"

namespace peerlane {

/// Which bytes a view names.
struct Footprint {
  Area area;
  std::optional<Address> named_twice{};
};

/// Takes constant time for a strided view whose dimensions nest in some order, and else time linear
/// in the runs. Throws `resource_limit` rather than list more than `piece_limit` of a strided
/// view's.
Footprint footprint_of(const Selection& view, std::uint64_t piece_limit);

/// An area for each set of runs. The runs of a set ascend, and no two sets share a byte, which
/// their areas can then tell each other at once.
std::vector<Area> disjoint_areas(std::vector<std::vector<Extent>> sets);

}  // namespace peerlane
