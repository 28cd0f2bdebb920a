#include "scheduler/group.hpp"

#include <algorithm>

namespace peerlane::scheduler {

Group::~Group() {
  for (const Member& member : members) {
    if (member.operation != nullptr) store.release(member.operation);
  }
}

void Group::end_own_mark() const noexcept {
  for (const Member& member : members) {
    if (member.operation == nullptr) continue;
    member.operation->mark_seen();
    member.operation->end_own_mark();
  }
}

void Group::take_outcome(Operation& member) {
  member.group = nullptr;
  if (member.failure) return member.retain();
  std::ranges::lower_bound(members, member.sequence, {}, &Member::sequence)->operation = nullptr;
}

Failure Group::first_failure() const {
  Failure first;
  for (const Member& member : members) {
    if (member.operation == nullptr) continue;
    if (member.operation->failure->code() != Errc::dependency_failed)
      return member.operation->failure;
    if (!first) first = member.operation->failure;
  }
  return first;
}

}  // namespace peerlane::scheduler
