#include "node/id_users.hpp"

namespace peerlane::node {

void IdUsers::use(User& user, const Key& key) {
  if (user.uses_all || user.used.contains(key)) return;
  const std::lock_guard lock(mutex_);
  if (user.used.size() < most_listed_) {
    user.used.insert(key);
    ++users_[key];
  } else {
    user.uses_all = true;
    ++users_of_all_;
  }
}

void IdUsers::note_failure(const Key& key) {
  const std::lock_guard lock(mutex_);
  if (failed_.size() < 16 * most_listed_) failed_.insert(key);  // The rest wait for `forget`.
}

void IdUsers::note_forgotten(const Key& key) {
  const std::lock_guard lock(mutex_);
  failed_.erase(key);
}

// Under the mutex, so that no newcomer's turn is forgotten with them.
void IdUsers::leave(User& user) {
  const std::lock_guard lock(mutex_);
  if (user.uses_all) --users_of_all_;
  for (const Key& key : user.used) {
    if (--users_[key] > 0) continue;
    users_.erase(key);
    // A peer's halves may have left turns of it too.
    if (users_of_all_ == 0 && (failed_.erase(key) > 0 || !key.second.empty())) forget_(key);
  }
  if (!user.uses_all || users_of_all_ > 0) return;
  boost::unordered::erase_if(failed_, [&](const Key& key) {
    if (users_.contains(key)) return false;
    forget_(key);
    return true;
  });
}

}  // namespace peerlane::node
