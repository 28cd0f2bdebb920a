#include "transfer/peer/watchers.hpp"

#include <mutex>

namespace peerlane::transfer {

// Here, a callback that goes is destroyed once the lock is released.
void Watchers::set(bool is_message, std::uint64_t id, Callback callback) {
  const std::lock_guard lock(mutex_);
  const auto place = callbacks_.try_emplace({is_message, id}).first;
  place->second.swap(callback);
  if (!place->second) callbacks_.erase(place);
}

void Watchers::unsubscribe(std::uint64_t subscription) {
  decltype(subscribers_)::node_type gone;
  const std::lock_guard lock(mutex_);
  gone = subscribers_.extract(subscription);
  if (gone) gone.mapped()->is_cancelled = true;
}

void Watchers::clear() {
  decltype(callbacks_) all;
  decltype(subscribers_) all_subscribers;
  const std::lock_guard lock(mutex_);
  all.swap(callbacks_);
  all_subscribers.swap(subscribers_);
}

std::uint64_t Watchers::subscribe(std::function<void(const PeerInfo&)> callback) {
  std::shared_ptr<Subscriber> subscriber(new Subscriber{std::move(callback)});
  const std::lock_guard lock(mutex_);
  subscribers_[++last_subscription_] = std::move(subscriber);
  return last_subscription_;
}

void Watchers::introduce(std::uint64_t subscription, const PeerInfo& peer) {
  const std::lock_guard lock(mutex_);
  const auto found = subscribers_.find(subscription);
  if (found != subscribers_.end() && !found->second->known->contains(peer.name))
    tell(found->second, peer);
}

void Watchers::end_introductions(std::uint64_t subscription) {
  const std::lock_guard lock(mutex_);
  if (const auto found = subscribers_.find(subscription); found != subscribers_.end())
    found->second->known.reset();
}

void Watchers::tell(const std::shared_ptr<Subscriber>& subscriber, const PeerInfo& peer) {
  if (subscriber->known) subscriber->known->insert(peer.name);
  callback_thread_.post([subscriber, peer] {
    if (!subscriber->is_cancelled) subscriber->callback(peer);
  });
}

void Watchers::note_change(const PeerInfo& peer) {
  const std::lock_guard lock(mutex_);
  for (const auto& [subscription, subscriber] : subscribers_) tell(subscriber, peer);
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
