#include "python/native/unconfirmed.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace peerlane::python {

// Behind a long queue that still runs, a call pays for only its share of a sweep.
void Unconfirmed::sweep_if_due() {
  constexpr std::size_t entries_per_call = 64;
  if (++calls_since_sweep_ * entries_per_call < entries_.size() && !has_failures_ &&
      !entries_.back().outcome->settled())
    return;
  if (const Failure failure = sweep()) {
    raise(failure->code(), "this call did nothing, as an operation failed after its wait(): {}",
          failure->what());
  }
}

Failure Unconfirmed::sweep() {
  calls_since_sweep_ = 0;
  has_failures_ = false;
  Failure first;
  std::erase_if(entries_, [&](const Entry& entry) {
    if (!entry.outcome->settled()) return false;
    if (!entry.outcome->failure || entry.outcome->seen()) return true;
    if (first) {
      has_failures_ = true;
      return false;
    }
    first = attempt([&] { entry.ticket.get(); });
    return true;
  });
  return first;
}

void Unconfirmed::log_failure() {
  if (const Failure failure = sweep())
    log::warning(fmt::format("an operation failed after its wait(): {}", failure->what()));
  entries_.clear();
}

}  // namespace peerlane::python
