#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "scheduler/extent_index.hpp"
#include "views/area.hpp"

namespace peerlane::scheduler {

struct Layer;
struct Operation;
struct Region;

/// Bytes that an operation touches: all of `extent`, or those of a mask within it.
struct Access : ExtentIndex::Entry {
  /// What most accesses have none of.
  struct Extras {
    std::shared_ptr<const Mask> mask;
    std::vector<Region*> more_regions;
    // The table's. It keeps the access as a layer, or as its runs.
    Layer* layer = nullptr;
    std::vector<Access> runs;
  };

  [[nodiscard]] Area area() const { return {extent, extras ? extras->mask : nullptr}; }
  Extras& make_extras() {
    if (!extras) extras = std::make_unique<Extras>();
    return *extras;
  }

  template <class Visit>
  void for_each_region(Visit visit) const {
    visit(*region);
    if (!extras) return;
    for (Region* more : extras->more_regions) visit(*more);
  }

  Operation* operation = nullptr;
  Region* region = nullptr;
  bool reads = false;
  bool writes = false;
  std::uint64_t last_writer_of = 0;  ///< How many bytes; the table's to keep.
  std::unique_ptr<Extras> extras;
};

struct Conflict {
  Operation* earlier;
  bool reads_result;  ///< If the earlier one fails, so must the later.
};

}  // namespace peerlane::scheduler
