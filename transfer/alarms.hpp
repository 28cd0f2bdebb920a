#pragma once

#include <algorithm>
#include <boost/intrusive/set.hpp>
#include <chrono>

#include "base/clock.hpp"
#include "transfer/half.hpp"

namespace peerlane::transfer {

/// The halves that can still time out, by when each is next due. Pure: it is told the time.
class Alarms {
 public:
  static constexpr std::chrono::seconds warn_after{30};

  struct Due {
    Half* half = nullptr;
    bool expired = false;  ///< Else it has waited for `warn_after`.
  };

  void set(Half& half) { insert(half, std::min(half.deadline, half.posted + warn_after)); }

  void clear(Half& half) {
    if (half.alarm_hook.is_linked()) halves_.erase(halves_.iterator_to(half));
  }

  [[nodiscard]] Time next() const { return halves_.empty() ? never : halves_.begin()->alarm; }

  /// One half that is due at `now`, if any. After its warning it stays, for its deadline.
  Due pop(Time now) {
    if (next() > now) return {};
    Half& half = *halves_.begin();
    clear(half);
    const bool expired = half.deadline <= now;
    if (!expired && half.deadline != never) insert(half, half.deadline);
    return {&half, expired};
  }

 private:
  struct ByAlarm {
    bool operator()(const Half& a, const Half& b) const { return a.alarm < b.alarm; }
  };

  void insert(Half& half, Time alarm) {
    half.alarm = alarm;
    halves_.insert(halves_.end(), half);  // Equal timeouts come in order, so the hint is right.
  }

  boost::intrusive::multiset<
      Half, boost::intrusive::compare<ByAlarm>,
      boost::intrusive::member_hook<Half, decltype(Half::alarm_hook), &Half::alarm_hook>>
      halves_;
};

}  // namespace peerlane::transfer
