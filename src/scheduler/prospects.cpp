#include "scheduler/prospects.hpp"

#include "scheduler/device_state.hpp"

namespace peerlane::scheduler {
namespace {

bool is_held(const Operation& each) {
  return each.stage_reached < (each.is_external ? Stage::finished : Stage::queued);
}

/// Whether no operation behind `conflicts` `is_risk`, as far back as they are held. With
/// `only_results` it follows just the edges that carry data. `is_clear` remembers that of an
/// operation, so that a long queue is searched once.
template <class IsRisk>
bool has_no_risk(std::span<const Conflict> conflicts, const Group* own, bool only_results,
                 bool GraphNode::*is_clear, IsRisk is_risk) {
  constexpr std::size_t max_visits = 4096;
  boost::container::small_vector<Operation*, 16> visited;
  bool has_none = true;
  bool has_met_own = false;
  const auto visit = [&](Operation& each, bool reads_result) {
    if (each.*is_clear || !is_held(each) || (only_results && !reads_result)) return;
    if (own != nullptr && !each.settled() && each.face->group == own) {
      has_met_own = true;
    } else if (is_risk(each)) {
      has_none = false;
    } else {
      each.*is_clear = true;
      visited.push_back(&each);
    }
  };
  for (const auto& [earlier, reads_result] : conflicts) visit(*earlier, reads_result);
  for (std::size_t i = 0; i < visited.size() && (has_none &= i < max_visits); ++i) {
    Operation& next = *visited[i];
    next.for_each_edge([&](const Edge& edge) { visit(*edge.earlier, edge.reads_result); });
    if (next.partner != nullptr) visit(*next.partner, true);
  }
  if (!has_none || has_met_own) {
    for (Operation* each : visited) each->*is_clear = false;
  }
  return has_none;
}

}  // namespace

bool are_sure_to_run(std::span<Operation* const> operations, const Group* own) {
  std::vector<Conflict> conflicts;
  for (const Operation* operation : operations) {
    for (const Access& access : operation->accesses)
      operation->device.accesses.find_conflicts(access, conflicts);
  }
  const auto is_half = [](const Operation& each) {
    return each.is_external || (each.role != Role::alone && !each.is_fused && !each.failure);
  };
  return has_no_risk(conflicts, own, false, &GraphNode::needs_no_partner,
                     [&](const Operation& each) { return is_half(each) && !each.partner; }) &&
         has_no_risk(conflicts, own, true, &GraphNode::has_sure_inputs, is_half);
}

}  // namespace peerlane::scheduler
