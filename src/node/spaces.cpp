#include "node/spaces.hpp"

#include "base/log.hpp"

namespace peerlane::node {

std::uint64_t Spaces::join(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = numbers_.try_emplace(name, next_number_);
  if (is_new) named_.emplace(next_number_++, Space{name});
  Space& space = named_.at(entry->second);
  reclaim(space);
  ++space.clients;
  return entry->second;
}

void Spaces::leave(std::uint64_t number, const std::string& client) {
  if (!is_named(number)) {
    if (!hosting_.end_space(number, true)) return;
    const std::uint64_t messages = backlog_of(number).messages;
    hosting_.end_space(number, false);
    dropped_messages_ += messages;
    return log::warning(fmt::format(
        "{} messages that {} had sent to itself are dropped with it; for another client to "
        "receive them, give both one `.space`",
        messages, client));
  }

  const std::lock_guard lock(mutex_);
  Space& space = named_.at(number);
  if (--space.clients > 0) return;
  if (!hosting_.end_space(number, true)) return erase(number);
  space.backlog = backlog_of(number);
  space.abandonment = ++abandonments_;
  abandoned_.emplace(space.abandonment, number);
  abandoned_bytes_ += space.backlog.cost();

  while (abandoned_bytes_ > max_abandoned_bytes_) {
    const std::uint64_t oldest = abandoned_.begin()->second;
    const Space& dropped = named_.at(oldest);
    hosting_.end_space(oldest, false);
    dropped_messages_ += dropped.backlog.messages;
    log::warning(fmt::format(
        "{} messages of {} bytes are dropped with the space {}, which has no client, to stay "
        "within limits.abandoned_message_bytes",
        dropped.backlog.messages, dropped.backlog.bytes, quote(dropped.name)));
    erase(oldest);
  }
}

std::string Spaces::name_of(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  const auto found = named_.find(number);
  return found != named_.end() ? found->second.name : "";
}

Spaces::Backlog Spaces::backlog_of(std::uint64_t number) {
  Backlog backlog;
  for (const transfer::WaitingMessages& each : hosting_.waiting_messages()) {
    if (each.space != number) continue;
    backlog.messages += each.count;
    backlog.bytes += each.bytes;
  }
  return backlog;
}

void Spaces::erase(std::uint64_t number) {
  Space& space = named_.at(number);
  reclaim(space);
  numbers_.erase(space.name);
  named_.erase(number);
}

void Spaces::reclaim(Space& space) {
  if (abandoned_.erase(std::exchange(space.abandonment, 0)) > 0)
    abandoned_bytes_ -= space.backlog.cost();
}

}  // namespace peerlane::node
