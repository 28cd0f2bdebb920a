#include "scheduler/prospects.hpp"

#include "scheduler/device_state.hpp"

namespace peerlane::scheduler {

bool would_start_unaided(std::span<Operation* const> parts, const Group* own) {
  constexpr std::size_t max_visits = 4096;
  boost::container::small_vector<Operation*, 16> held;
  bool is_unaided = true;
  bool waits_for_own = false;
  // `is_sure` also tells which have been visited, and stays only if all turn out so.
  const auto visit = [&](Operation& each) {
    if (each.is_sure || each.stage_reached >= (each.is_external ? Stage::finished : Stage::queued))
      return;
    if (each.is_external ||
        (each.role != Role::alone && each.partner == nullptr && !each.failure)) {
      (own != nullptr&& each.group == own ? waits_for_own = true : is_unaided = false);
      return;
    }
    each.is_sure = true;
    held.push_back(&each);
  };

  std::vector<Conflict> conflicts;
  for (const Operation* part : parts) {
    for (const Access& access : part->accesses)
      part->device.accesses.find_conflicts(access, conflicts);
  }
  for (const Conflict& conflict : conflicts) visit(*conflict.earlier);
  for (std::size_t i = 0; i < held.size() && (is_unaided &= i < max_visits); ++i) {
    Operation& next = *held[i];
    next.for_each_edge([&](const Edge& edge) { visit(*edge.earlier); });
    if (next.partner != nullptr) visit(*next.partner);
  }
  if (!is_unaided || waits_for_own) {
    for (Operation* each : held) each->is_sure = false;
  }
  return is_unaided;
}

}  // namespace peerlane::scheduler
