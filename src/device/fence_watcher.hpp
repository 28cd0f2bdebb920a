#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "backend/backend.hpp"
#include "base/clock.hpp"
#include "device/command.hpp"

namespace peerlane::device {

/// The fences of callers' streams, which a server follows outside its lanes.
/// Not thread-safe.
///
/// Most are waited for by an operation in a stream, whose end shows that they have passed. So the
/// driver is seldom asked, unless `hurry` says that something on the host waits.
class FenceWatcher {
 public:
  /// `done` is called once `fence` has passed, with the fault that ended it, if any.
  void add(backend::FencePtr fence, Done done);
  /// Holds until none is left.
  void hurry() noexcept { hurried_ = count_ > 0; }
  /// False if none has passed.
  bool reap();
  /// Calls every `done` as if its fence had passed.
  void give_up();
  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }

 private:
  struct Watch {
    backend::FencePtr fence;
    Done done;
  };
  struct Timeline {
    std::deque<Watch> watches;
    Time next_query;
  };

  bool reap(Timeline& timeline, Time now);

  std::map<std::uint64_t, Timeline> timelines_;  ///< One that has just run empty stays, for reuse.
  std::size_t count_ = 0;
  bool hurried_ = false;
};

}  // namespace peerlane::device
