#pragma once

#include <cstdint>
#include <map>

#include "base/failure.hpp"
#include "transfer/deadlines.hpp"
#include "transfer/half.hpp"
#include "transfer/matcher.hpp"
#include "transfer/route_table.hpp"

namespace peerlane::transfer {

/// Why the two cannot be copied on any route, or null. `overlap` says that they share a byte.
Failure check_pair(const Half& send, const Half& receive, bool overlap);
/// What a half fails with that meets a failed turn.
Failure late_partner(const Failure& failed_turn, std::uint64_t id);

/// Says which halves belong together, whether they may be copied, by which route, and until when.
/// Guarded by the scheduler's lock.
class Coordinator {
 public:
  /// `look` is as `Deadlines` takes it.
  Coordinator(RouteTable routes, std::uint64_t failed_turn_limit, std::function<Time()> look)
      : routes_(std::move(routes)),
        failed_turn_limit_(failed_turn_limit),
        matcher_(failed_turn_limit),
        deadlines_(std::move(look)) {}

  /// Constant, so it needs no lock.
  [[nodiscard]] const RouteTable& routes() const noexcept { return routes_; }
  Matcher& matcher(std::uint64_t space) {
    return space == 0 ? matcher_ : spaces_.try_emplace(space, failed_turn_limit_).first->second;
  }
  /// Drops the turns of a space in which no half waits.
  void end_space(std::uint64_t space) { spaces_.erase(space); }
  [[nodiscard]] std::uint64_t failed_turns() const noexcept;
  Deadlines& deadlines() noexcept { return deadlines_; }

  /// Sets `choice`, or returns why both halves must fail with nothing written.
  Failure choose(const Half& send, const Half& receive, bool overlap, RouteChoice& choice) const;

  /// Takes a failed half out of all waiting. If it was unpaired, it keeps its turn.
  void withdraw(Half& half, const Failure& failure) {
    deadlines_.clear(half);
    if (half.is_linked()) matcher(half.space).withdraw(half, failure);
  }

 private:
  const RouteTable routes_;
  const std::uint64_t failed_turn_limit_;
  Matcher matcher_;
  std::map<std::uint64_t, Matcher> spaces_;
  Deadlines deadlines_;
};

}  // namespace peerlane::transfer
