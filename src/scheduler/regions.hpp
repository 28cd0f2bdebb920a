#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "backend/backend.hpp"
#include "memory/pool.hpp"
#include "scheduler/access_table.hpp"
#include "scheduler/extent_index.hpp"

namespace peerlane::scheduler {

/// The memory behind a buffer: one allocation or one wrap.
struct Region : ExtentIndex::Entry {
  memory::Pool* pool = nullptr;  ///< Null for a wrap.
  bool is_applications = false;  ///< A wrap of memory that the application may write unseen.
  backend::Reach reach;
  backend::Sharing sharing = backend::Sharing::none;  ///< Of a wrap, outside the pools.
  std::shared_ptr<const void> owner;
  /// Set if its owner keeps it as it is. The VMM memory of a lasting wrap may be mapped anew.
  std::shared_ptr<const backend::ApplicationSegment> allocation;
  /// One for the caller's handles together, and one for each access that has not settled. The
  /// scheduler's lock guards it, so a launch pays for no atomic count.
  std::uint64_t uses = 1;
};

/// Ends the life of one device's regions. Guarded by the scheduler's lock.
class Regions {
 public:
  Regions(const memory::Pool& device, const memory::Pool& pinned, AccessTable& accesses)
      : pools_{&device, &pinned}, accesses_(accesses) {}

  void add_wrapped(Region& region) {
    if (!region.extent.empty()) wrapped_.insert(region);
  }

  /// Drops one use. The last one deletes the region, and returns its owner for the caller to
  /// release outside the lock.
  [[nodiscard]] std::shared_ptr<const void> release(Region& region) {
    return --region.uses == 0 ? destroy(std::unique_ptr<Region>(&region)) : nullptr;
  }

 private:
  std::shared_ptr<const void> destroy(std::unique_ptr<Region> region);
  void forget_unreachable(Extent extent);

  std::array<const memory::Pool*, 2> pools_;
  AccessTable& accesses_;
  ExtentIndex wrapped_;
};

}  // namespace peerlane::scheduler
