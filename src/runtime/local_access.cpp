#include "runtime/local_access.hpp"

namespace peerlane::runtime {

std::string LocalAccess::describe() const {
  return fmt::format("{} {}", shared->puts ? "put into" : "get from", quote(shared->name));
}

// The send of a pair settles first, and a message to this runtime arrives in its call.
std::shared_ptr<const void> LocalAccess::conclude(Time now) {
  if (side != Side::send) return {};
  TransferOperation::conclude(now);
  const auto exposure = std::move(shared->exposure);
  const auto owner = std::move(shared->owner);
  const auto notification = std::move(shared->notification);
  if (!failure && owner) {
    Failure refusal = attempt([&] { owner->offer(notification, {}); });
    if (!refusal) refusal = notification->outcome;
    if (refusal)
      failure = partner->failure = make_failure(refusal->code(), "{}: {}", face->full_name(),
                                                transfer::notification_failure(refusal)->what());
  }
  if (Open* const open = shared->open) {
    std::set<LocalAccess*>& of_exposure = open->at(exposure->id);
    of_exposure.erase(this);
    if (of_exposure.empty()) open->erase(exposure->id);
  }
  return {};
}

}  // namespace peerlane::runtime
