#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <map>
#include <vector>

namespace peerlane::cli {

/// Finds how far to shift the clocks of timelines, so that their transfers make sense: no receive
/// moves before its send is posted, and no send ends before its receive is posted.
class ClockShifts {
 public:
  /// In nanoseconds, on the clock of that timeline.
  struct Half {
    std::size_t timeline = 0;
    std::int64_t posted = 0;
    std::int64_t met = 0;  ///< A time by which its partner must have been posted.
  };

  struct Result {
    std::vector<std::int64_t> shifts;  ///< That of the first timeline is 0.
    bool is_consistent = true;         ///< If not, the clocks have drifted apart meanwhile.
  };

  /// The two halves of a transfer have one `flow`.
  void add(std::uint64_t flow, const Half& half);
  /// Shifts none that need not be.
  [[nodiscard]] Result solve(std::size_t timelines) const;

 private:
  void require(const Half& posted, const Half& met);

  /// Past a limit, it takes only the flows that have none of these bits.
  std::uint64_t skipped_bits_ = 0;
  boost::unordered_flat_map<std::uint64_t, Half> alone_;
  /// By how much the second's shift must exceed the first's.
  std::map<std::pair<std::size_t, std::size_t>, std::int64_t> least_;
};

}  // namespace peerlane::cli
