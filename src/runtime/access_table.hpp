#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/extent.hpp"
#include "base/failure.hpp"
#include "runtime/extent_index.hpp"

namespace peerlane::runtime {

struct Operation;
struct Region;

/// One run of bytes that an operation touches. An operation has any number of them, so a scattered
/// view conflicts by its own bytes and not by the range around them.
struct Access : ExtentIndex::Entry {
  Operation* operation = nullptr;
  Region* region = nullptr;
  bool reads = false;
  bool writes = false;
  std::uint64_t last_writer_of = 0;  ///< How many bytes; the table's to keep.
};

/// For each byte of one device: its last unfinished writer, its readers since, and whether it holds
/// a failure's mark. Pure. Every call takes logarithmic time, plus what overlaps its extent.
class AccessTable {
 public:
  struct Conflict {
    Operation* earlier;
    bool reads_result;  ///< If the earlier one fails, so must the later.
  };

  [[nodiscard]] bool empty() const noexcept { return segments_.empty() && readers_.empty(); }

  /// Some mark within `extent`, or null.
  [[nodiscard]] Failure find_mark(Extent extent) const;

  /// Enters the newest access, and appends what must come before it. A write takes the place of the
  /// marks and accesses that it covers: later work reaches those through it.
  void add(Access& access, std::vector<Conflict>& conflicts);
  void remove(Access& access);

  /// Marks the bytes for which `access` still has the last word.
  void mark_written(Access& access, const Failure& mark);
  /// Sets or, with null, clears the mark, whatever becomes of the unfinished writers.
  void set_mark(Extent extent, const Failure& mark);

  /// Drops all that is known of memory that is being freed.
  void forget(Extent extent);

 private:
  struct Segment {
    Address end = 0;
    Access* writer = nullptr;
    bool follows_writer = false;  ///< False once a later call has set or cleared the mark.
    Failure mark;
  };
  using Segments = CachedMap<Address, Segment>;

  /// The first segment that ends after `address`.
  template <class Map>
  static auto first_from(Map& segments, Address address);
  /// Splits at the ends of `extent`, and returns the segments within it.
  std::pair<Segments::iterator, Segments::iterator> isolate(Extent extent);
  Segments::iterator split(Segments::iterator segment, Address at);
  static void disown(Segments::iterator segment);

  Segments segments_;
  ExtentIndex readers_;
};

}  // namespace peerlane::runtime
