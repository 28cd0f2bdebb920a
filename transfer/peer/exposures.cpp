#include "transfer/peer/exposures.hpp"

#include "net/crypto.hpp"
#include "views/remote_view.hpp"

namespace peerlane::transfer {

Failure Exposure::refusal(std::uint64_t size, bool writes) const {
  if (size != view.size())
    return make_failure(Errc::invalid_argument,
                        "the exposure has {} bytes, and not {}; look it up with remote()",
                        view.size(), size);
  return writable || !writes ? nullptr : detail::read_only_failure(name);
}

Failure withdrawn_failure() {
  return make_failure(Errc::not_found,
                      "the exposure has been withdrawn, or has ended with its runtime or its "
                      "device; once it is exposed again, get a new Remote from remote()");
}

std::uint64_t Exposures::next_id() {
  const std::lock_guard lock(mutex_);
  if (last_id_ == 0) last_id_ = net::random_token() >> 1;
  return ++last_id_;
}

void Exposures::begin(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  entries_.try_emplace(id);
}

void Exposures::add(ExposurePtr exposure) {
  const std::lock_guard lock(mutex_);
  if (closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
  if (ids_.contains(exposure->name))
    raise(Errc::invalid_argument, "a buffer is exposed as {} already; withdraw it first",
          quote(exposure->name));
  if (const auto count = counts_.find(exposure->client);
      (count != counts_.end() ? count->second : 0) >= limit_)
    raise(Errc::resource_limit,
          "{} buffers are exposed, which is limits.kept_buffers; withdraw some", limit_);
  ++counts_[exposure->client];
  const std::uint64_t id = ids_[exposure->name] = exposure->id;
  entries_[id].exposure = std::move(exposure);
}

Exposures::Users Exposures::open(std::uint64_t id, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return {};
  found->second.is_open = true;
  found->second.failure = failure;
  return found->second.users;
}

// The users stay, since a second caller must not return before they have all been told.
Exposures::Users Exposures::remove(std::uint64_t id) {
  ExposurePtr removed;  // Let go of after the lock.
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return {};
  if ((removed = std::move(found->second.exposure))) {
    ids_.erase(removed->name);
    if (--counts_[removed->client] == 0) counts_.erase(removed->client);
  }
  return found->second.users;
}

void Exposures::end(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto ended = entries_.extract(id);
  lock.unlock();
  if (ended.empty()) return;
  for (const auto& then : ended.mapped().at_end) then();
}

bool Exposures::await_end(std::uint64_t id, std::function<void()> then) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found != entries_.end()) found->second.at_end.push_back(std::move(then));
  return found != entries_.end();
}

Exposures::Found Exposures::use(Entry& entry, const std::weak_ptr<Peer>& user) {
  if (!entry.exposure) raise(withdrawn_failure());
  if (entry.failure) raise(entry.failure);
  // Peers come and go, so the gone ones are swept out each time that the set has doubled.
  if (!user.expired() && entry.users.insert(user).second && std::has_single_bit(entry.users.size()))
    std::erase_if(entry.users, [](const auto& each) { return each.expired(); });
  return {entry.exposure, entry.is_open};
}

Exposures::Found Exposures::find(std::string_view name, const std::weak_ptr<Peer>& user) {
  const std::lock_guard lock(mutex_);
  const auto found = ids_.find(name);
  if (found == ids_.end())
    raise(Errc::not_found,
          "nothing is exposed as {}; check the name, and ask once its owner has called expose()",
          quote(name));
  return use(entries_.at(found->second), user);
}

Exposures::Found Exposures::find(std::uint64_t id, const std::weak_ptr<Peer>& user) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) raise(withdrawn_failure());
  return use(found->second, user);
}

// Nobody has been told the id of one that is not open.
ExposurePtr Exposures::find_open(std::uint64_t id, const std::weak_ptr<Peer>& user) {
  Found found = find(id, user);
  if (!found.is_open) raise(withdrawn_failure());
  return std::move(found.exposure);
}

std::optional<std::uint64_t> Exposures::owner_of(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || !found->second.exposure) return {};
  return found->second.exposure->client;
}

std::vector<ExposurePtr> Exposures::list() {
  const std::lock_guard lock(mutex_);
  std::vector<ExposurePtr> all;
  all.reserve(ids_.size());
  for (const auto& [name, id] : ids_) all.push_back(entries_.at(id).exposure);
  return all;
}

std::vector<std::uint64_t> Exposures::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  std::vector<std::uint64_t> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(id);
  return all;
}

}  // namespace peerlane::transfer
