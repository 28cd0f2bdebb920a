#pragma once

#include <peerlane/future.hpp>

#include <cstddef>
#include <vector>

#include "base/completion.hpp"

namespace peerlane::python {

/// The operations of one device whose `wait()` returned before they had succeeded. The program goes
/// on as if they will, and a plain array carries no mark, so a later call must tell it otherwise.
/// The GIL guards it.
///
/// It holds little more than is pending, since each call that could add one drops those that have
/// settled, or throws.
class Unconfirmed {
 public:
  void add(const detail::Ticket& ticket, const detail::Completion& outcome) {
    if (!outcome.settled() || outcome.failure) entries_.push_back({ticket, &outcome});
  }

  /// Throws the first failure that has not been thrown yet.
  void raise_failure() {
    if (!entries_.empty()) sweep_if_due();
  }

  /// Forgets all, for a device that will get no further call, and logs that failure.
  void log_failure();

 private:
  struct Entry {
    detail::Ticket ticket;
    const detail::Completion* outcome;
  };

  void sweep_if_due();
  /// Drops those that have settled, but for the failures that are yet to be thrown. Of those, it
  /// takes out the first, which then counts as thrown.
  Failure sweep();

  std::vector<Entry> entries_;
  std::size_t calls_since_sweep_ = 0;
  bool has_failures_ = false;
};

}  // namespace peerlane::python
