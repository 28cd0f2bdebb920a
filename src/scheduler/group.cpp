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
  has_had_members = true;
  if (member.failure) {
    const auto precedence = [](const Failure& cause, std::uint64_t place) {
      return std::pair(cause->code() == Errc::dependency_failed, place);
    };
    if (!first_failure_ ||
        precedence(member.failure, member.sequence) < precedence(first_failure_, first_failed_)) {
      first_failure_ = member.failure;
      first_failed_ = member.sequence;
    }
    if (member.tenant == nullptr || member.own_mark) return member.retain();
  }
  std::ranges::lower_bound(members, member.sequence, {}, &Member::sequence)->operation = nullptr;
  ++gone_;
  compact();
}

void Group::seal() noexcept {
  is_sealed_ = true;
  compact();
}

void Group::compact() noexcept {
  constexpr std::size_t few = 64;
  if (!is_sealed_ || members.capacity() <= few + 4 * (members.size() - gone_)) return;
  std::erase_if(members, [](const Member& member) { return member.operation == nullptr; });
  members.shrink_to_fit();
  gone_ = 0;
}

}  // namespace peerlane::scheduler
