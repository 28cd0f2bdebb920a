#include "node/id_users.hpp"

namespace peerlane::node {

void IdUsers::use(User& user, std::uint64_t id) {
  if (user.uses_all || user.used.contains(id)) return;
  const std::lock_guard lock(mutex_);
  if (user.used.size() < most_listed_) {
    user.used.insert(id);
    ++users_[id];
  } else {
    user.uses_all = true;
    ++users_of_all_;
  }
}

void IdUsers::note_failure(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (failed_.size() < 16 * most_listed_) failed_.insert(id);  // The rest wait for `forget`.
}

void IdUsers::note_forgotten(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  failed_.erase(id);
}

// Under the mutex, so that no newcomer's turn is forgotten with them.
void IdUsers::leave(User& user) {
  const std::lock_guard lock(mutex_);
  if (user.uses_all) --users_of_all_;
  for (const std::uint64_t id : user.used) {
    if (--users_[id] > 0) continue;
    users_.erase(id);
    if (users_of_all_ == 0 && failed_.erase(id) > 0) forget_(id);
  }
  if (!user.uses_all || users_of_all_ > 0) return;
  boost::unordered::erase_if(failed_, [&](std::uint64_t id) {
    if (users_.contains(id)) return false;
    forget_(id);
    return true;
  });
}

}  // namespace peerlane::node
