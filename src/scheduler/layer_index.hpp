#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "base/failure.hpp"
#include "scheduler/access.hpp"

namespace peerlane::scheduler {

/// An access, or a change of marks, that is kept whole. For its bytes it hides all that is older.
struct Layer : ExtentIndex::Entry {
  Area area;
  std::uint64_t age = 0;
  bool reads_only = false;
  Access* access = nullptr;  ///< Null once that is gone.
  Failure mark;
  std::uint64_t spent = 0;  ///< Steps that comparisons with it have taken.
};

/// Finds the layers that may share a byte with an area. They belong to the caller.
///
/// The bounds of a matrix's columns all overlap. So layers that repeat with one period over the
/// same rows form a family, which is found by its bounds, and searched by the place within a row.
class LayerIndex {
 public:
  void insert(Layer& layer) {
    const std::uint64_t period = period_of(layer);
    layer.extent = period != 0 ? layer.area.phase(period) : layer.area.bounds;
    if (period == 0) return loners_.insert(layer);
    const auto [at, is_new] = families_.try_emplace(key_of(layer, period));
    Family& family = at->second;
    if (is_new) {
      std::tie(family.period, family.extent.begin, family.extent.end) = at->first;
      by_bounds_.insert(family);
    }
    family.members.insert(layer);
  }

  void erase(Layer& layer) {
    const std::uint64_t period = period_of(layer);
    if (period == 0) return loners_.erase(layer);
    const auto at = families_.find(key_of(layer, period));
    at->second.members.erase(layer);
    if (!at->second.members.empty()) return;
    by_bounds_.erase(at->second);
    families_.erase(at);
  }

  /// It may visit a layer twice.
  template <class Visit>
  void visit(const Area& area, Visit visit) {
    for_each<Layer>(loners_, area, visit);
    for_each<Family>(by_bounds_, area, [&](Family& family) {
      const std::uint64_t period = family.period;
      const Extent phase = area.phase(period);
      if (phase.empty()) return for_each<Layer>(family.members, {{0, 2 * period}}, visit);
      // Either may reach into the next period.
      for_each<Layer>(family.members, {phase}, visit);
      for_each<Layer>(family.members, {{phase.begin + period, phase.end + period}}, visit);
      if (phase.end > period) for_each<Layer>(family.members, {{0, phase.end - period}}, visit);
    });
  }

 private:
  struct Family : ExtentIndex::Entry {
    std::uint64_t period = 0;
    ExtentIndex members;  ///< By their phase.
  };
  using Key = std::tuple<std::uint64_t, Address, Address>;

  /// 0 for one that belongs to no family.
  static std::uint64_t period_of(const Layer& layer) {
    const std::uint64_t period = layer.area.mask ? layer.area.mask->period() : 0;
    return period != 0 && !layer.area.phase(period).empty() ? period : 0;
  }

  static Key key_of(const Layer& layer, std::uint64_t period) {
    const Extent bounds = layer.area.bounds;
    return {period, bounds.begin / period * period, ((bounds.end - 1) / period + 1) * period};
  }

  template <class Kind, class Visit>
  static void for_each(ExtentIndex& index, const Area& area, const Visit& visit) {
    index.visit(area, [&](Extent /*extent*/, ExtentIndex::Group& group) {
      for (auto& entry : group) visit(static_cast<Kind&>(entry));
      return false;
    });
  }

  ExtentIndex loners_;
  std::map<Key, Family> families_;
  ExtentIndex by_bounds_;
};

}  // namespace peerlane::scheduler
