#pragma once

#include <algorithm>
#include <boost/intrusive/set.hpp>
#include <chrono>

#include "base/clock.hpp"
#include "base/mailbox.hpp"
#include "base/thread.hpp"
#include "transfer/half.hpp"

namespace peerlane::transfer {

/// The halves that can still time out, by when each is next due. Guarded by the scheduler's lock.
///
/// It has a thread of its own: a server may be inside the driver, and a callback may be waiting for
/// the very timeout.
class Deadlines {
 public:
  static constexpr std::chrono::seconds warn_after{30};

  struct Due {
    Half* half = nullptr;
    bool expired = false;  ///< Else it has waited for `warn_after`.
  };

  /// The thread calls `look`, which takes the lock, calls `pop` until nothing is due, and returns
  /// `next_look()`.
  explicit Deadlines(std::function<Time()> look)
      : thread_(start_thread("pl-deadlines", [this, look = std::move(look)] {
          for (bell_.sleep(never); bell_.answer(), !stopping_;) bell_.sleep(look());
        })) {}
  Deadlines(const Deadlines&) = delete;
  Deadlines& operator=(const Deadlines&) = delete;
  ~Deadlines() { stop(); }

  /// Under no lock.
  void stop() {
    if (stopping_.exchange(true)) return;
    bell_.ring();
    thread_.join();
  }

  void set(Half& half) {
    insert(half, std::min(half.deadline, half.posted + warn_after));
    if (half.alarm >= next_look_) return;
    next_look_ = half.alarm;
    bell_.ring();
  }

  void clear(Half& half) {
    if (half.alarm_hook.is_linked()) halves_.erase(halves_.iterator_to(half));
  }

  Time next_look() { return next_look_ = next(); }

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

  [[nodiscard]] Time next() const { return halves_.empty() ? never : halves_.begin()->alarm; }

  void insert(Half& half, Time alarm) {
    half.alarm = alarm;
    halves_.insert(halves_.end(), half);  // Equal timeouts come in order, so the hint is right.
  }

  boost::intrusive::multiset<
      Half, boost::intrusive::compare<ByAlarm>,
      boost::intrusive::member_hook<Half, decltype(Half::alarm_hook), &Half::alarm_hook>>
      halves_;
  Time next_look_ = never;
  alignas(cache_line) Doorbell bell_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace peerlane::transfer
