#pragma once

#include <cstdint>
#include <vector>

#include "base/failure.hpp"
#include "transfer/alarms.hpp"
#include "transfer/half.hpp"
#include "transfer/matcher.hpp"
#include "transfer/routes/route_table.hpp"

namespace peerlane::transfer {

/// Why the two cannot be copied on any route, or null. `overlap` says that they share a byte.
Failure check_pair(const Half& send, const Half& receive, bool overlap);
/// What a half fails with that meets a failed turn.
Failure late_partner(const Failure& failed_turn, std::uint64_t id);
/// And one whose route cannot be had. `peerlane selftest` knows it by its words.
Failure route_refused(Route insisted, std::string_view obstacle);

/// Says which halves belong together, whether they may be copied, and by which route. It has no
/// thread: it runs on whichever holds the runtime's lock.
class Coordinator {
 public:
  struct Verdict {
    Choice choice;
    Failure refusal;            ///< If set, both halves fail and nothing is written.
    bool new_fallback = false;  ///< The first slow route between these two devices.
  };

  Coordinator(RouteTable routes, std::uint64_t failed_turn_limit)
      : routes_(std::move(routes)),
        matcher_(failed_turn_limit),
        fell_back_(routes_.size() * routes_.size()) {}

  /// Constant, so it needs no lock.
  [[nodiscard]] const RouteTable& routes() const noexcept { return routes_; }
  Matcher& matcher() noexcept { return matcher_; }
  Alarms& alarms() noexcept { return alarms_; }

  Verdict judge(const Half& send, const Half& receive, bool overlap);

  /// Takes a failed half out of all waiting. If it was unpaired, it keeps its turn.
  void withdraw(Half& half, const Failure& failure) {
    alarms_.clear(half);
    if (half.is_linked()) matcher_.withdraw(half, failure);
  }

 private:
  const RouteTable routes_;
  Matcher matcher_;
  Alarms alarms_;
  std::vector<bool> fell_back_;
};

}  // namespace peerlane::transfer
