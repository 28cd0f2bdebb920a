#include "scheduler/regions.hpp"

#include <algorithm>
#include <vector>

namespace peerlane::scheduler {

std::shared_ptr<const void> Regions::destroy(std::unique_ptr<Region> region) {
  if (region->pool != nullptr) {
    accesses_.forget(region->extent);
    region->pool->release(region->extent.begin);
  } else if (!region->extent.empty()) {
    wrapped_.erase(*region);
    if (accesses_.may_have_marks()) forget_unreachable(region->extent);
  }
  return std::move(region->owner);
}

// A mark must stay on the bytes that another buffer can still read.
void Regions::forget_unreachable(Extent extent) {
  std::vector<Extent> reachable;
  wrapped_.visit({extent}, [&](Extent other, ExtentIndex::Group&) {
    reachable.push_back(other);
    return false;
  });
  for (const memory::Pool* pool : pools_) {
    if (const Extent block = pool->block_at(extent.begin); !block.empty())
      reachable.push_back(block);
  }
  coalesce(reachable);
  reachable.push_back({extent.end, extent.end});
  Address done = extent.begin;
  for (const Extent kept : reachable) {
    if (done < kept.begin) accesses_.forget({done, kept.begin});
    done = std::max(done, kept.end);
  }
}

}  // namespace peerlane::scheduler
