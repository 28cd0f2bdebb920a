#include "scheduler/journal.hpp"

#include <algorithm>
#include <limits>

namespace peerlane::scheduler {

template <class Predicate>
void Journal::drop_if(Released& released, Predicate predicate) {
  std::erase_if(failures_, [&](const Entry& entry) {
    if (!predicate(entry)) return false;
    --entry.face->journal_entries;
    released.push_back(entry.face);
    return true;
  });
}

void Journal::observe(Observer* observer) {
  observer_ = observer;
  if (observer == nullptr) return;
  for (Operation& operation : unsettled_) observer->on_admitted(operation);
}

void Journal::settle(Operation& operation, Time now, Released& released) {
  if (observer_ != nullptr) [[unlikely]]
    observer_->on_settled(operation, now);
  if (operation.journal_hook.is_linked()) unsettled_.erase(unsettled_.iterator_to(operation));
  if (!operation.failure) return;
  if (failures_.size() >= compact_at_) compact(released);
  operation.face->retain();
  ++operation.face->journal_entries;
  failures_.push_back({operation.sequence, operation.face});
}

// Of the failures whose futures are gone, `sync` can throw only the first. The last stays too, for
// a `sync` that was already waiting when the later ones were called.
void Journal::compact(Released& released) {
  const auto unreachable = [](const Entry& entry) {
    return entry.face->references() == entry.face->journal_entries && !entry.face->seen();
  };
  std::uint64_t first = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t last = 0;
  for (const Entry& entry : failures_) {
    if (!unreachable(entry)) continue;
    first = std::min(first, entry.sequence);
    last = std::max(last, entry.sequence);
  }
  drop_if(released, [&](const Entry& entry) {
    return entry.face->seen() ||
           (first < entry.sequence && entry.sequence < last && unreachable(entry));
  });
  compact_at_ = 2 * failures_.size() + 64;
}

Operation* Journal::take_failures(std::uint64_t sequence, Released& released) {
  const Entry* first = nullptr;
  for (const Entry& entry : failures_) {
    if (entry.sequence > sequence || entry.face->seen()) continue;
    if (first == nullptr || entry.sequence < first->sequence) first = &entry;
  }
  Operation* const found = first != nullptr ? first->face : nullptr;
  if (found != nullptr) found->retain();
  drop_if(released, [&](const Entry& entry) { return entry.sequence <= sequence; });
  return found;
}

}  // namespace peerlane::scheduler
