#pragma once

#include <algorithm>
#include <bit>
#include <boost/intrusive/list.hpp>
#include <tuple>

#include "base/node_cache.hpp"
#include "views/area.hpp"

namespace peerlane::scheduler {

/// Extents that may overlap, searchable by overlap. Entries belong to the caller.
///
/// They are sorted by size class and then by start, so a search looks back only as far as an extent
/// of each class can reach. Equal extents share one node, however many there are.
class ExtentIndex {
  struct Link : boost::intrusive::list_base_hook<> {};
  using Key = std::tuple<unsigned, Address, Address>;

 public:
  using Group = boost::intrusive::list<Link, boost::intrusive::constant_time_size<false>>;

  struct Entry : Link {
    Extent extent;  ///< Not empty, and constant while in an index.

   private:
    friend class ExtentIndex;
    CachedMap<Key, Group>::iterator group_;
  };

  [[nodiscard]] bool empty() const noexcept { return groups_.empty(); }

  void insert(Entry& entry) {
    const auto size_class = static_cast<unsigned>(std::bit_width(entry.extent.size()));
    // The parts of a buffer mostly come in their order.
    entry.group_ =
        groups_.try_emplace(groups_.end(), {size_class, entry.extent.begin, entry.extent.end});
    entry.group_->second.push_back(entry);
  }

  /// Does nothing if the entry is not in the index.
  void erase(Entry& entry) {
    if (!entry.is_linked()) return;
    Group& group = entry.group_->second;
    group.erase(group.iterator_to(entry));
    if (group.empty()) groups_.erase(entry.group_);
  }

  /// Calls `visit(extent, group)` for each extent that has a byte of `area`, and takes out the
  /// group's entries if it returns true. It skips those in the gaps.
  template <class Visit>
  void visit(const Area& area, Visit visit) {
    for (auto at = groups_.begin(); at != groups_.end();) {
      const unsigned size_class = std::get<0>(at->first);
      const auto first_that_may_reach = [&](Address address) {
        return Key{size_class, address - std::min(address, ~Address{0} >> (64 - size_class)), 0};
      };
      const Key past{size_class, area.bounds.end, 0};
      for (at = groups_.lower_bound(first_that_may_reach(area.bounds.begin));
           at != groups_.end() && at->first < past;) {
        const Extent extent{std::get<1>(at->first), std::get<2>(at->first)};
        const Extent run = area.first_in({extent.begin, area.bounds.end});
        if (run.overlaps(extent)) {
          at = visit(extent, at->second) ? groups_.erase(at) : std::next(at);
        } else {
          const Key next = run.empty() ? past : first_that_may_reach(run.begin);
          at = at->first < next ? groups_.lower_bound(next) : std::next(at);
        }
      }
      at = groups_.lower_bound(Key{size_class + 1, 0, 0});
    }
  }

 private:
  CachedMap<Key, Group> groups_;
};

}  // namespace peerlane::scheduler
