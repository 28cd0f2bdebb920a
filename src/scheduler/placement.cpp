#include "scheduler/placement.hpp"

#include <algorithm>

#include "scheduler/device_state.hpp"

namespace peerlane::scheduler {
namespace {

/// Visits the edges of an operation and its partner from operations that have not finished.
template <class Visit>
void for_each_open_edge(Operation& lead, Visit visit) {
  for (Operation* each : {&lead, lead.partner}) {
    if (each == nullptr) continue;
    each->for_each_edge([&](Edge& edge) {
      if (edge.earlier->stage_reached != Stage::finished) visit(edge);
    });
  }
}

bool block(Edge& edge, Stage stage) {
  if (edge.earlier->is_gate) edge.earlier->device.server.hurry_gates();
  edge.awaited = stage;
  ++edge.later->blockers;
  return true;
}

/// Blocks `lead` until all before it have reached `stage`, but for those on `exempt`, where the
/// stream keeps the order. False if there is nothing to wait for.
bool await(Operation& lead, Stage stage, const Lane* exempt = nullptr) {
  bool blocked = false;
  for_each_open_edge(lead, [&](Edge& edge) {
    Operation& earlier = *edge.earlier;
    if (earlier.stage_reached >= stage || (exempt != nullptr && earlier.lane == exempt)) return;
    if (stage > Stage::queued) earlier.fence_wanted.store(true, std::memory_order_relaxed);
    blocked = block(edge, stage);
  });
  return blocked;
}

bool await_severed(Operation& lead) {
  if (!lead.device.saw_severed && (lead.partner == nullptr || !lead.partner->device.saw_severed))
    return false;
  bool blocked = false;
  for (Operation* each : {&lead, lead.partner}) {
    if (each == nullptr) continue;
    each->for_each_edge([&](Edge& edge) {
      if (edge.earlier->severed) blocked = block(edge, Stage::retired);
    });
  }
  return blocked;
}

/// What has finished may still fail through the work before it.
bool await_success(Operation& lead) {
  bool blocked = false;
  lead.for_each_edge([&](Edge& edge) { blocked = block(edge, Stage::retired); });
  return blocked;
}

/// The last fence of each other stream that `lead` depends on.
void collect_waits(Operation& lead, const Lane* own) {
  for_each_open_edge(lead, [&](const Edge& edge) {
    const Operation& earlier = *edge.earlier;
    if (own != nullptr && earlier.lane == own) return;
    if (earlier.is_gate && !earlier.fence->is_of(*lead.device.context))
      earlier.device.server.hurry_gates();
    const auto same = std::find_if(lead.waits.begin(), lead.waits.end(), [&](const auto& fence) {
      return !earlier.is_gate && fence->timeline() == earlier.fence->timeline();
    });
    if (same == lead.waits.end()) {
      lead.waits.push_back(earlier.fence);
    } else if (earlier.fence->covers(**same)) {
      *same = earlier.fence;
    }
  });
}

/// For an operation that depends on work outside its home lane.
Lane* choose_side_lane(Operation& lead, const Lane& home) {
  Lanes& lanes = lead.device.lanes;
  Lane* lane = nullptr;
  for_each_open_edge(lead, [&](const Edge& edge) {
    const Operation& earlier = *edge.earlier;
    if (!lanes.is_side_lane(earlier.lane)) return;
    // A side lane that is not idle has a last operation; of a pair, that is the send.
    const Operation* last = earlier.lane->last;
    if (last == &earlier || last == earlier.partner) lane = earlier.lane;
  });
  if (await(lead, Stage::fenced, lane)) return nullptr;
  collect_waits(lead, lane);
  if (lane == nullptr) lane = lanes.find_side_lane(lead.work, lead.waits);
  if (lane == nullptr) {
    lead.waits.clear();
    await(lead, Stage::finished, &home);
  }
  return lane;
}

}  // namespace

bool place(Operation& lead) {
  if (await_severed(lead)) return false;
  if (lead.starts == Start::when_succeeded) return !await_success(lead);
  if (lead.starts == Start::when_finished) return !await(lead, Stage::finished);

  if (lead.waits_on_host && await(lead, Stage::finished)) return false;

  Lane* lane = &lead.device.lanes.home(lead.work);
  bool at_home = true;
  for_each_open_edge(lead, [&](const Edge& edge) { at_home &= edge.earlier->lane == lane; });
  if (!at_home) lane = await(lead, Stage::queued) ? nullptr : choose_side_lane(lead, *lane);
  if (lane == nullptr) return false;

  Lanes::enter(*lane, &lead, lead.work, lead.waits);
  ++lane->entered;
  for (Operation* each : {&lead, lead.partner}) {
    if (each == nullptr) continue;
    each->lane = lane;
    each->place_in_lane = lane->entered;
  }
  if (lead.shared_runs == 0) return true;
  for_each_open_edge(lead, [&](const Edge& edge) {
    if (edge.earlier->lane != lane) return;
    lead.lane_gap = static_cast<std::uint8_t>(
        std::min<std::uint64_t>(lead.lane_gap, lane->entered - edge.earlier->place_in_lane));
  });
  return true;
}

}  // namespace peerlane::scheduler
