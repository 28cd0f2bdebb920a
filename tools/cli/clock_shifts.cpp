#include "tools/cli/clock_shifts.hpp"

#include <algorithm>

namespace peerlane::cli {

void ClockShifts::add(std::uint64_t flow, const Half& half) {
  constexpr std::size_t max_alone = 1 << 20;
  if ((flow & skipped_bits_) != 0) return;
  if (const auto [other, is_new] = alone_.try_emplace(flow, half); !is_new) {
    require(half, other->second);
    require(other->second, half);
    alone_.erase(other);
  }
  if (alone_.size() < max_alone) return;
  skipped_bits_ = skipped_bits_ << 1 | std::uint64_t{1} << 24;
  erase_if(alone_, [&](const auto& entry) { return (entry.first & skipped_bits_) != 0; });
}

void ClockShifts::require(const Half& posted, const Half& met) {
  if (posted.timeline == met.timeline) return;
  const std::int64_t least = posted.posted - met.met + 1;
  std::int64_t& known = least_.try_emplace({posted.timeline, met.timeline}, least).first->second;
  known = std::max(known, least);
}

// These are difference constraints, and this is Bellman and Ford's way to meet them.
ClockShifts::Result ClockShifts::solve(std::size_t timelines) const {
  constexpr std::int64_t farthest = std::int64_t{1} << 60;  // Decades, and still no overflow.
  Result result{std::vector<std::int64_t>(timelines), false};
  std::vector<std::int64_t>& shifts = result.shifts;
  for (std::size_t round = 0; round <= timelines && !result.is_consistent; ++round) {
    result.is_consistent = true;
    for (const auto& [ends, least] : least_) {
      const std::int64_t needed =
          std::min(shifts[ends.first] + std::min(least, farthest), farthest);
      if (shifts[ends.second] >= needed) continue;
      shifts[ends.second] = needed;
      result.is_consistent = false;
    }
  }
  for (const std::int64_t first = shifts.front(); std::int64_t & shift : shifts) shift -= first;
  return result;
}

}  // namespace peerlane::cli
