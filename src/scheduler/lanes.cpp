#include "scheduler/lanes.hpp"

#include <algorithm>
#include <span>

namespace peerlane::scheduler {
namespace {

/// Whether waiting for `waits` leaves nothing to wait for in `fence`.
bool is_covered(const backend::FencePtr& fence, const Fences& waits) {
  return fence->passed() || std::any_of(waits.begin(), waits.end(),
                                        [&](const auto& wait) { return wait->covers(*fence); });
}

template <class Predicate>
void drop_if(Fences& fences, Predicate predicate) {
  fences.erase(std::remove_if(fences.begin(), fences.end(), predicate), fences.end());
}

}  // namespace

Lanes::Lanes(std::size_t lane_count) : lanes_(lane_count) {
  for (std::size_t i = 0; i < lanes_.size(); ++i) lanes_[i].index = i;
}

bool Lanes::is_side_lane(const Lane* lane) const noexcept {
  return lane != nullptr && lane->index >= lanes_.size() - side_lanes &&
         lane == &lanes_[lane->index];
}

Lane* Lanes::find_side_lane(std::uint32_t work, const Fences& waits) {
  Lane* idle = nullptr;
  for (Lane& lane : std::span(lanes_).last(side_lanes)) {
    if (lane.unfinished == 0) {
      if (idle == nullptr) idle = &lane;
    } else if (lane.work == work &&
               std::all_of(lane.awaited.begin(), lane.awaited.end(),
                           [&](const auto& fence) { return is_covered(fence, waits); })) {
      return &lane;
    }
  }
  return idle;
}

void Lanes::enter(Lane& lane, const Operation* operation, std::uint32_t work, Fences& waits) {
  lane.work = lane.unfinished == 0 || lane.work == work ? work : Work::mixed;
  lane.last = operation;
  ++lane.unfinished;
  if (waits.empty()) return;
  // By identity: two threads' fences on one caller's stream may be numbered in the wrong order,
  // which may cost a choice of lane but must never cost a wait.
  drop_if(waits, [&](const auto& fence) {
    return std::find(lane.awaited.begin(), lane.awaited.end(), fence) != lane.awaited.end();
  });
  drop_if(lane.awaited, [&](const auto& fence) { return is_covered(fence, waits); });
  lane.awaited.insert(lane.awaited.end(), waits.begin(), waits.end());
}

void Lanes::leave(Lane& lane, const Operation* operation) noexcept {
  if (lane.last == operation) lane.last = nullptr;
  if (--lane.unfinished == 0) lane.awaited.clear();
}

}  // namespace peerlane::scheduler
