#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/extent.hpp"
#include "base/failure.hpp"
#include "scheduler/access.hpp"

namespace peerlane::scheduler {

/// `AccessTable` for accesses without a mask, where its calls have their contracts. Each takes
/// logarithmic time, plus what overlaps its extent.
class RunTable {
 public:
  struct Segment {
    Address end = 0;
    Access* writer = nullptr;
    bool follows_writer = false;  ///< False once a later call has set or cleared the mark.
    Failure mark;
  };

  [[nodiscard]] bool empty() const noexcept { return segments_.empty() && readers_.empty(); }

  [[nodiscard]] Failure find_mark(Extent extent) const;
  void add(Access& access, std::vector<Conflict>& conflicts);
  void remove(Access& access);
  void mark_written(Access& access, const Failure& mark);
  void set_mark(Extent extent, const Failure& mark);
  void forget(Extent extent);

  // The halves of `add`, which leave the other side as it is.
  void add_reader(Access& access) { readers_.insert(access); }
  void add_writer(Access& access, std::vector<Conflict>& conflicts);
  /// Appends the readers of bytes in `area`, and if it `overtakes` drops those that it covers.
  void note_readers(const Area& area, bool overtakes, std::vector<Conflict>& conflicts);

  /// Calls `visit(extent, segment)` for each that has a byte of `area`, until that returns true.
  /// It skips those in the gaps.
  template <class Visit>
  bool find_segment(const Area& area, Visit visit) const {  // NOLINT(modernize-use-nodiscard)
    for (auto at = first_from(segments_, area.bounds.begin); at != segments_.end();) {
      const Extent run = area.first_in({at->first, area.bounds.end});
      if (run.empty()) break;
      if (run.begin >= at->second.end) {
        at = first_from(segments_, run.begin);
        continue;
      }
      if (visit(Extent{at->first, at->second.end}, at->second)) return true;
      ++at;
    }
    return false;
  }

 private:
  using Segments = CachedMap<Address, Segment>;

  /// The first segment that ends after `address`.
  template <class Map>
  static auto first_from(Map& segments, Address address) -> decltype(segments.begin()) {
    auto at = segments.lower_bound(address);
    if (at == segments.begin() || (at != segments.end() && at->first == address)) return at;
    const auto before = std::prev(at);
    return before->second.end > address ? before : at;
  }
  /// Splits at the ends of `extent`, and returns the segments within it.
  std::pair<Segments::iterator, Segments::iterator> isolate(Extent extent);
  Segments::iterator split(Segments::iterator segment, Address at);
  static void disown(Segments::iterator segment);

  Segments segments_;
  ExtentIndex readers_;
};

}  // namespace peerlane::scheduler
