#include "transfer/peer/watchers.hpp"

#include <mutex>

namespace peerlane::transfer {

// In these two, a callback that goes is destroyed once the lock is released.
void Watchers::set(bool is_message, std::uint64_t id, Callback callback) {
  const std::lock_guard lock(mutex_);
  const auto place = callbacks_.try_emplace({is_message, id}).first;
  place->second.swap(callback);
  if (!place->second) callbacks_.erase(place);
}

void Watchers::clear() {
  decltype(callbacks_) all;
  const std::lock_guard lock(mutex_);
  all.swap(callbacks_);
}

void Watchers::note_send(const std::string& peer, bool is_message, std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (const auto found = callbacks_.find({is_message, id}); found != callbacks_.end())
    callback_thread_.post([callback = found->second, peer] { callback(peer, {}); });
}

void Watchers::note_loss(const std::string& peer, const Failure& loss) {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : callbacks_)
    callback_thread_.post([callback = entry.second, peer, loss] { callback(peer, loss); });
}

}  // namespace peerlane::transfer
