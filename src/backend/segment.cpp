#include "backend/segment.hpp"

#include <atomic>

#include "base/failure.hpp"

namespace peerlane::backend {

std::uint64_t Segment::next_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

void Segment::on_free(const std::string& key, std::function<void()> tell) {
  const std::lock_guard lock(mutex_);
  watchers_[key] = std::move(tell);
}

void Segments::add(std::shared_ptr<Segment> segment) {
  const std::lock_guard lock(mutex_);
  segments_.emplace(segment->extent().begin, std::move(segment));
}

bool Segments::free(Address start) noexcept {
  std::unique_lock lock(mutex_);
  const auto freed = segments_.extract(start);
  if (freed.empty()) return false;
  std::unique_lock own(freed.mapped()->mutex_);
  const auto watchers = std::exchange(freed.mapped()->watchers_, {});
  if (!watchers.empty()) draining_until_ = Clock::now() + std::chrono::seconds(1);
  own.unlock();
  lock.unlock();
  for (const auto& [key, tell] : watchers) attempt(tell);
  return true;
}

SegmentName Segments::name_of(Extent extent) const {
  const std::lock_guard lock(mutex_);
  const auto next = segments_.upper_bound(extent.begin);
  if (next == segments_.begin()) return {};
  const Segment& segment = *std::prev(next)->second;
  return segment.extent().contains(extent) ? SegmentName{segment.id(), segment.extent()}
                                           : SegmentName{};
}

std::shared_ptr<Segment> Segments::find(const SegmentName& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = segments_.find(name.extent.begin);
  return found != segments_.end() && found->second->id() == name.id ? found->second : nullptr;
}

bool Segments::is_draining() const {
  const std::lock_guard lock(mutex_);
  return Clock::now() < draining_until_;
}

}  // namespace peerlane::backend
