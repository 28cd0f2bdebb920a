#include "transfer/peer/inbox.hpp"

#include "transfer/peer/session.hpp"

namespace peerlane::transfer {
namespace {

/// This runtime's own messages stay within their space.
bool may_receive(const PeerTransfer& receive, const Session& sender) {
  return !sender.peer().empty() || sender.space == receive.space;
}

}  // namespace

std::shared_ptr<Peer> Inbox::post(const PeerTransferPtr& receive) {
  const std::lock_guard lock(mutex_);
  Line& line = lines_[receive->id];
  for (auto sender = line.senders.begin(); sender != line.senders.end(); ++sender) {
    if (!may_receive(*receive, **sender)) continue;
    if (std::shared_ptr<Peer> peer = (*sender)->carrier.lock()) {
      line.senders.splice(line.senders.end(), line.senders, sender);
      return peer;
    }
  }
  receives_[receive.get()] = line.receives.insert(line.receives.end(), receive);
  return {};
}

bool Inbox::is_awaited(const PeerTransfer& receive) {
  const std::lock_guard lock(mutex_);
  const auto line = lines_.find(receive.id);
  return line != lines_.end() &&
         std::ranges::any_of(line->second.senders,
                             [&](const Session* each) { return may_receive(receive, *each); });
}

bool Inbox::withdraw(const PeerTransfer& receive) {
  const std::lock_guard lock(mutex_);
  const auto found = receives_.find(&receive);
  if (found == receives_.end()) return false;
  remove(lines_.find(receive.id), found->second);
  return true;
}

PeerTransferPtr Inbox::take(const Session& sender, std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  return take_locked(sender, id);
}

PeerTransferPtr Inbox::take_or_note(const Session& sender, std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (PeerTransferPtr receive = take_locked(sender, id)) return receive;
  if (const auto [place, is_new] = senders_.try_emplace({&sender, id}); is_new) {
    std::list<const Session*>& senders = lines_[id].senders;
    place->second = senders.insert(senders.end(), &sender);
  }
  return {};
}

void Inbox::strike(const Session& sender, std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto struck = senders_.extract({&sender, id});
  if (struck.empty()) return;
  const auto line = lines_.find(id);
  line->second.senders.erase(struck.mapped());
  drop_if_empty(line);
}

PeerTransferPtr Inbox::take_locked(const Session& sender, std::uint64_t id) {
  const auto line = lines_.find(id);
  if (line == lines_.end()) return {};
  const auto found = std::ranges::find_if(line->second.receives, [&](const PeerTransferPtr& each) {
    return may_receive(*each, sender);
  });
  if (found == line->second.receives.end()) return {};
  PeerTransferPtr receive = *found;
  remove(line, found);
  return receive;
}

void Inbox::remove(Lines::iterator line, std::list<PeerTransferPtr>::iterator receive) {
  receives_.erase(receive->get());
  line->second.receives.erase(receive);
  drop_if_empty(line);
}

void Inbox::drop_if_empty(Lines::iterator line) {
  if (line->second.receives.empty() && line->second.senders.empty()) lines_.erase(line);
}

}  // namespace peerlane::transfer
