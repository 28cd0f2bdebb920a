#include "transfer/peer/messages.hpp"

#include <map>

#include "transfer/peer/session.hpp"

namespace peerlane::transfer {

Messages::Message::Message(std::string_view text, Account& from)
    : bytes(text), sender(from.shared_from_this()) {
  ++sender->messages;
  sender->message_bytes += bytes.size();
}

Messages::Message::~Message() {
  --sender->messages;
  sender->message_bytes -= bytes.size();
}

Messages::Messages(Session& session, Account& peers_account)
    : session_(session),
      peers_account_(peers_account),
      turns_(session.limits().failed_turns, session.own_account) {}

Messages::~Messages() {
  for (const std::uint64_t id : in_inbox_) session_.inbox->strike(session_, id);
}

void Messages::offer(const PeerTransferPtr& receive, const Failure& refusal) {
  if (refusal) {
    session_.open(receive);
    session_.end(*receive, refusal);
  } else {
    take_turn(receive);
  }
  tell_inbox(receive->id);
}

void Messages::take_turn(const PeerTransferPtr& receive) {
  const auto [message, failed_turn] = turns_.take_turn(*receive);
  session_.open(receive);
  if (failed_turn) return session_.receives.meet_failed_turn(*receive, failed_turn, {});
  if (message != nullptr) deliver(static_cast<Message&>(*message), *receive);
}

void Messages::forget(std::uint64_t id) {
  const bool were_the_peers = failed_turns(id) > 0;
  turns_.forget(id);
  if (were_the_peers) session_.receives.send_turns(true, id);
  tell_inbox(id);
}

void Messages::forget_all() {
  turns_.forget_all();
  for (const std::uint64_t id : std::vector(in_inbox_.begin(), in_inbox_.end())) tell_inbox(id);
}

void Messages::tell_inbox(std::uint64_t id) {
  Half any;
  any.side = Side::receive;
  any.id = id;
  while (turns_.is_awaited(any)) {
    const PeerTransferPtr receive = session_.inbox->take_or_note(session_, id);
    if (!receive) return void(in_inbox_.insert(id));
    take_turn(receive);
  }
  if (in_inbox_.erase(id) > 0) session_.inbox->strike(session_, id);
}

void Messages::take(const Frame& frame, std::string_view body) {
  pair_or_keep(frame, body);
  tell_inbox(frame.first);
}

void Messages::pair_or_keep(const Frame& frame, std::string_view body) {
  Failure failure = frame.error != 0 ? session_.failure_in(frame, body) : nullptr;
  const bool is_own = session_.peer().empty() && !failure;
  Account& sender = is_own ? session_.sends.account_of(frame.serial) : peers_account_;
  // One that a receive waits for passes any limit.
  if (!turns_.has_line(frame.first)) {
    if (const PeerTransferPtr any = session_.inbox->take(session_, frame.first)) take_turn(any);
  }
  Message& message = keep(frame.first, failure ? "" : body, sender);
  auto* const receive = static_cast<PeerTransfer*>(turns_.take_turn(message).partner);
  if (const auto& tell = session_.receives.on_unmatched; receive == nullptr && tell)
    tell(true, message.id);
  if (const Limits& limits = session_.limits(); !failure && receive == nullptr &&
                                                (sender.messages > limits.pending_operations ||
                                                 sender.message_bytes > limits.message_bytes)) {
    failure = make_failure(Errc::resource_limit,
                           "{} messages of this sender, with {} bytes, would wait to be received, "
                           "which is past the receiver's limits.pending_operations or "
                           "limits.message_bytes; receive them, or raise that",
                           sender.messages.load(), sender.message_bytes.load());
  }
  if (failure) {
    receive != nullptr ? session_.end(*receive, failure) : turns_.withdraw(message, failure);
    kept_.erase(message.place);
    return session_.receives.send_refusal(frame.serial, failure, receive == nullptr);
  }
  session_.send_frame({.type = Frame::Type::done, .serial = frame.serial});
  if (receive != nullptr) deliver(message, *receive);
}

void Messages::put_back(std::uint64_t id, std::string_view bytes, std::uint64_t incarnation) {
  Message& message = keep(id, bytes, peers_account_);
  message.incarnation = incarnation;
  Half* const receive = turns_.take_turn(message).partner;
  receive != nullptr ? deliver(message, static_cast<PeerTransfer&>(*receive))
                     : turns_.move_to_front(message);
  tell_inbox(id);
}

Messages::Message& Messages::keep(std::uint64_t id, std::string_view bytes, Account& sender) {
  Message& message = kept_.emplace_back(bytes, sender);
  message.place = std::prev(kept_.end());
  message.id = id;
  message.account = &peers_account_;
  message.posted = Clock::now();
  message.incarnation = session_.peers_incarnation();
  return message;
}

void Messages::deliver(Message& message, PeerTransfer& receive) {
  receive.message = message.bytes;
  receive.sender = session_.peer();
  receive.incarnation = message.incarnation;
  kept_.erase(message.place);
  session_.end(receive, {});
}

void Messages::list(std::uint64_t space, std::vector<WaitingMessages>& all) const {
  const Time now = Clock::now();
  std::map<std::uint64_t, std::size_t> places;
  for (const Message& message : kept_) {
    const auto [place, is_new] = places.try_emplace(message.id, all.size());
    if (is_new) all.push_back({session_.peer(), space, message.id, 0, 0, now - message.posted});
    ++all[place->second].count;
    all[place->second].bytes += message.bytes.size();
  }
}

}  // namespace peerlane::transfer
