#include "device/fence_watcher.hpp"

#include <utility>

#include "device/completion_check.hpp"

namespace peerlane::device {

void FenceWatcher::add(backend::FencePtr fence, Done done) {
  auto& watches = timelines_[fence->timeline()].watches;
  watches.push_back({std::move(fence), std::move(done)});
  ++count_;
}

bool FenceWatcher::reap() {
  if (empty()) return false;
  const Time now = Clock::now();
  bool progress = false;
  for (auto at = timelines_.begin(); at != timelines_.end();) {
    Timeline& timeline = at->second;
    progress |= reap(timeline, now);
    const bool is_unused = timeline.watches.empty() && now >= timeline.next_query;
    at = is_unused ? timelines_.erase(at) : std::next(at);
  }
  hurried_ &= !empty();
  return progress;
}

bool FenceWatcher::reap(Timeline& timeline, Time now) {
  std::deque<Watch>& watches = timeline.watches;
  if (watches.empty()) return false;
  if (timeline.next_query == Time{}) timeline.next_query = now + idle_query_interval;
  const bool asks = hurried_ || (now >= timeline.next_query && !watches.front().fence->passed());
  bool progress = false;
  for (Failure fault; !watches.empty(); fault = {}) {
    const Watch& first = watches.front();
    if (!first.fence->passed() && !(asks && first.fence->poll(fault))) break;
    first.done(fault);
    watches.pop_front();
    --count_;
    progress = true;
  }
  if (progress || asks) timeline.next_query = now + idle_query_interval;
  return progress;
}

void FenceWatcher::give_up() {
  for (const auto& [id, timeline] : std::exchange(timelines_, {})) {
    for (const Watch& watch : timeline.watches) watch.done({});
  }
  count_ = 0;
}

}  // namespace peerlane::device
