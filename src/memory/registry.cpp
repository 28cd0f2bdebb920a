#include "memory/registry.hpp"

#include <atomic>

#include "base/failure.hpp"

namespace peerlane::memory {

void Registry::add(Extent extent, std::shared_ptr<backend::Segment> segment, bool is_exportable) {
  static std::atomic<std::uint64_t> last_id{0};
  const std::lock_guard lock(mutex_);
  entries_.emplace(extent.begin,
                   Entry{{++last_id, extent,
                          is_exportable ? backend::Sharing::descriptors : backend::Sharing::none},
                         std::move(segment)});
}

bool Registry::remove(Address start) noexcept {
  std::unique_lock lock(mutex_);
  const Entry entry = std::move(entries_.extract(start).mapped());
  if (!entry.handles.empty()) draining_until_ = Clock::now() + std::chrono::seconds(1);
  lock.unlock();
  for (const auto& [holder, revoke] : entry.handles) attempt(revoke);
  return entry.segment != nullptr;
}

Registration Registry::find(Extent extent) const {
  const std::lock_guard lock(mutex_);
  const auto next = entries_.upper_bound(extent.begin);
  if (next == entries_.begin()) return {};
  const Registration& range = std::prev(next)->second.range;
  return range.extent.contains(extent) ? range : Registration{};
}

Registration Registry::name(std::shared_ptr<const backend::ApplicationSegment> segment,
                            backend::Sharing sharing) {
  if (!segment) return {};
  return {segment->identity() | std::uint64_t{1} << 63, segment->extent(), sharing,
          std::move(segment)};
}

std::shared_ptr<const backend::Segment> Registry::segment_of(const Registration& range) const {
  if (range.application) return range.application;
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(range.extent.begin);
  return found != entries_.end() && found->second.range.id == range.id ? found->second.segment
                                                                       : nullptr;
}

bool Registry::add_handle(const Registration& range, const std::string& holder,
                          std::function<void()> revoke) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(range.extent.begin);
  if (found == entries_.end() || found->second.range.id != range.id) return false;
  found->second.handles[holder] = std::move(revoke);
  return true;
}

bool Registry::is_draining() const {
  const std::lock_guard lock(mutex_);
  return Clock::now() < draining_until_;
}

}  // namespace peerlane::memory
