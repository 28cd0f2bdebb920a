#include "transfer/peer/receives.hpp"

#include "base/prefetch.hpp"
#include "transfer/coordinator.hpp"
#include "transfer/peer/session.hpp"

namespace peerlane::transfer {

Receives::Receives(Session& session)
    : session_(session),
      transfers_(session.limits().failed_turns, session.own_account),
      deferred_(session.limits().failed_turns, session.own_account),
      messages(session, *peers_account_) {}

bool Receives::is_caught_up() const noexcept {
  return session_.state() == Session::State::connected;
}

bool Receives::is_awaited(const PeerTransfer& receive) const {
  return receive.is_message ? messages.is_awaited(receive)
                            : is_caught_up() && transfers_.is_awaited(receive);
}

bool Receives::is_ahead(std::uint64_t id) const {
  Half send;
  send.id = id;
  return transfers_.is_awaited(send);
}

void Receives::offer(const PeerTransferPtr& receive, const Failure& refusal) {
  if (receive->is_message) return messages.offer(receive, refusal);
  // A batch's partner is on its way, and counts on it.
  Matcher& line = line_of_receives();
  const Matcher::Match match = receive->batch ? line.take_turn(*receive) : line.offer(*receive);
  session_.open(receive);
  if (match.partner == nullptr && !match.failed_turn) session_.batches.note_receive(receive->id);
  if (match.failed_turn) return meet_failed_turn(*receive, match.failed_turn, refusal);
  if (match.partner == nullptr) return refusal ? abort(*receive, refusal) : post(*receive);
  auto& offer = static_cast<Offer&>(*match.partner);
  if (!refusal) return pair(offer, *receive);
  refuse(offer, refusal);
  session_.end(*receive, refusal);
}

void Receives::post(PeerTransfer& receive) {
  if (receive.place.kind == Place::Kind::hidden || !session_.shares_places() || !is_caught_up() ||
      receive.is_captured)
    return;
  receive.posting = ++last_posting_;
  session_.send_place(receive.place, receive.device_index);
  session_.send_frame(
      {.type = Frame::Type::posted, .serial = receive.posting, .first = receive.id});
}

// Once it is paired, its `ready` says the same.
void Receives::send_state(const PeerTransfer& receive) {
  if (receive.posting == 0 || (receive.is_paired && receive.place.state == Place::State::ready))
    return;
  session_.send_frame({.type = Frame::Type::state,
                       .kind = static_cast<std::uint8_t>(receive.place.state),
                       .pushes = true,
                       .serial = receive.posting,
                       .first = receive.id,
                       .second = receive.serial});
}

void Receives::meet_failed_turn(PeerTransfer& receive, const Failure& turn,
                                const Failure& refusal) {
  send_turns(receive.is_message, receive.id);
  session_.end(receive, refusal ? refusal : late_partner(turn, receive.id));
}

void Receives::take_failed_turn(Side side, std::uint64_t id, const Failure& cause) {
  if (!is_caught_up() && forgotten_.contains(id)) return;
  Half half;
  half.side = side;
  half.id = id;
  const auto [partner, failed_turn] = transfers_.take_turn(half);
  if (partner == nullptr && !failed_turn) transfers_.withdraw(half, cause);
  if (partner == nullptr) return;
  side == Side::send ? session_.end(static_cast<PeerTransfer&>(*partner), cause)
                     : refuse(static_cast<Offer&>(*partner), cause);
}

void Receives::ready(PeerTransfer& receive) {
  send_state(receive);
  if (receive.is_paired && !session_.shares_places())
    session_.undecided.push_back(receive.shared_from_this());
  session_.set_ready(receive);
}

void Receives::abort(PeerTransfer& receive, const Failure& cause) {
  if (receive.is_message) {
    messages.leave(receive);
  } else if (receive.is_linked()) {
    line_of_receives().withdraw(receive, cause);
  } else {
    refuse(*offers_.at(receive.serial), cause);
  }
  session_.end(receive, cause);
}

void Receives::forget(std::uint64_t id) {
  deferred_.forget(id);
  if (!is_caught_up()) forgotten_.insert(id);
  drop_failed_turns(id);
}

void Receives::drop_failed_turns(std::uint64_t id) {
  const bool were_the_peers = transfers_.failed_turns(Side::send, id) > 0;
  transfers_.forget(id);
  if (were_the_peers) send_turns(false, id);
  messages.forget(id);
}

void Receives::forget_all() {
  for (Matcher* matcher : {&transfers_, &deferred_}) matcher->forget_all();
  messages.forget_all();
}

void Receives::lose(const Failure& cause) {
  for (const auto& [serial, offer] : offers_) transfers_.withdraw(*offer, cause);
  offers_.clear();
  eager_bytes_ = 0;
}

void Receives::restart() {
  forget_all();
  last_offered_ = 0;
}

void Receives::resume(std::uint64_t last_repeated, std::uint64_t peers_pending_operations) {
  // It stops at `room_for_turns` ids. A few may have several records, and its live sends may fail.
  constexpr std::uint64_t no_overflow = std::uint64_t{1} << 60;
  max_peers_records_ = 2 * (room_for_turns(session_.limits().failed_turns) +
                            std::min(peers_pending_operations, no_overflow));
  last_repeated_ = last_repeated;
  catch_up();
}

void Receives::catch_up() {
  if (last_offered_ < last_repeated_) return;
  session_.set_caught_up();
  forgotten_ = {};
  // No send of the peer's waits, so these meet failed turns or none.
  deferred_.drain([this](Half& receive, const Failure& failure) {
    const Failure turn = transfers_.take_turn(receive).failed_turn;
    if (failure)
      return turn ? send_turns(false, receive.id) : transfers_.withdraw(receive, failure);
    if (turn) meet_failed_turn(static_cast<PeerTransfer&>(receive), turn, {});
  });
}

void Receives::take_next(const Frame& frame, std::string_view body) {
  require_frame(frame.serial == last_offered_ + 1, "the serial {} in place of {}", frame.serial,
                last_offered_ + 1);
  if (frame.type == Frame::Type::forget) {
    forgotten_.erase(frame.first);  // What it repeats after this is newer.
    drop_failed_turns(frame.first);
    session_.send_frame({.type = Frame::Type::waiting, .serial = frame.serial});
  } else if (frame.type == Frame::Type::batch_verdict) {
    session_.batches.take_verdict(frame);
    session_.send_frame({.type = Frame::Type::waiting, .serial = frame.serial});
  } else if (frame.type == Frame::Type::put || frame.type == Frame::Type::got) {
    take_one_sided(frame, body);
  } else if (!is_caught_up() && forgotten_.contains(frame.first)) {
    send_refusal(frame.serial, session_.failure_in(frame, body), false);
  } else {
    require_frame(is_caught_up() || frame.error != 0, "a repeated send that has not failed");
    require_frame(peers_account_->turn_records <= max_peers_records_,
                  "more than {} records of failed turns", max_peers_records_);
    frame.type == Frame::Type::message ? messages.take(frame, body) : take_offer(frame, body);
  }
  ++last_offered_;
  if (!is_caught_up()) catch_up();
}

Receives::Offer& Receives::add_offer(const Frame& frame) {
  Offer& offer = *(offers_[frame.serial] = std::make_unique<Offer>());
  offer.serial = frame.serial;
  offer.id = frame.first;
  offer.account = peers_account_.get();
  offer.view.range.end = frame.second;
  offer.place = session_.take_place();
  offer.can_push = frame.pushes;
  offer.expects_partner = frame.is_late;
  if (frame.kind != 0) offer.insisted = static_cast<Route>(frame.kind - 1);
  return offer;
}

void Receives::take_one_sided(const Frame& frame, std::string_view body) {
  Failure failure = frame.error != 0 ? session_.failure_in(frame, body) : nullptr;
  PeerTransferPtr receive;
  if (!failure && frame.type == Frame::Type::got) {
    receive = session_.accesses.take_get(frame.first);
    if (!receive) failure = make_failure(Errc::cancelled, "its get is over");
  } else if (!failure) {
    failure = attempt([&] { receive = session_.serving.take_put(frame, body); });
  }
  Offer& offer = add_offer(frame);
  if (failure) return refuse(offer, failure);
  // A put's frame has the size of the exposure, and its view is the receive's.
  if (frame.type == Frame::Type::put) offer.view.range.end = receive->view.size();
  pair(offer, *receive);
}

void Receives::take_offer(const Frame& frame, std::string_view body) {
  Failure failure = frame.error != 0 ? session_.failure_in(frame, body) : nullptr;
  Manifest manifest;
  if (!failure && !body.empty())
    require_frame(!attempt([&] { manifest = Manifest::decode(body, frame.second); }),
                  "a malformed manifest");
  Offer& offer = add_offer(frame);
  offer.manifest = std::move(manifest);
  offer.is_captured = frame.captured;

  const auto [partner, failed_turn] = transfers_.take_turn(offer);
  if (failed_turn) return refuse(offer, late_partner(failed_turn, offer.id));
  if (partner != nullptr) {
    auto& receive = static_cast<PeerTransfer&>(*partner);
    if (!failure) return pair(offer, receive);
    session_.end(receive, failure);
    return refuse(offer, failure);
  }
  if (on_unmatched) on_unmatched(false, offer.id);
  if (!failure && frame.only_if_awaited)
    failure = make_failure(Errc::resource_limit,
                           "the sender's queue is at its limit and not draining, and no receive "
                           "waits; post the partners that pending() shows");
  if (!failure && offers_.size() > session_.limits().pending_operations)
    failure = make_failure(Errc::resource_limit,
                           "{} sends wait to be received, which is past the receiver's "
                           "limits.pending_operations; receive them, or raise that",
                           offers_.size());
  if (!failure) return session_.send_frame({.type = Frame::Type::waiting, .serial = offer.serial});
  transfers_.withdraw(offer, failure);
  refuse(offer, failure, true);
}

void Receives::take_set(const Frame& frame) {
  const auto found = offers_.find(frame.serial);
  if (found == offers_.end()) return;
  Offer& offer = *found->second;
  offer.place.state = Place::State::ready;
  if (!offer.receive) return;
  offer.receive->set_partners_state(offer.place.state);
  session_.set_cleared(*offer.receive);
}

void Receives::take_state(const Frame& frame) {
  const auto found = offers_.find(frame.serial);
  if (found == offers_.end()) return;
  Offer& offer = *found->second;
  require_frame(offer.place.state != Place::State::ready, "a send that is no longer ready");
  offer.place.state = Place::State::held_back;
  if (offer.receive) offer.receive->set_partners_state(offer.place.state);
}

void Receives::take_held(const Frame& frame) {
  const auto offer = offers_.find(frame.serial);
  if (offer == offers_.end()) return;
  const PeerTransferPtr receive = offer->second->receive;
  require_frame(receive && receive->is_pulled, "a confirmation of what was not pulled");
  landed(*receive);
}

// A message that has arrived is no offer, and stays.
void Receives::take_withdrawal(const Frame& frame, std::string_view body) {
  const Failure cause = session_.failure_in(frame, body);
  const auto found = offers_.find(frame.serial);
  if (found == offers_.end()) return;
  Offer& offer = *found->second;
  if (!offer.receive) transfers_.withdraw(offer, cause);
  if (frame.only_if_awaited) {
    if (!offer.receive) refuse(offer, cause, true);
    return;
  }
  if (offer.receive) session_.end(*offer.receive, cause);
  erase_offer(frame.serial);
}

void Receives::send_turns(bool is_message, std::uint64_t id) {
  session_.send_frame(
      {.type = Frame::Type::turns,
       .kind = is_message ? std::uint8_t{1} : std::uint8_t{0},
       .first = id,
       .second = is_message ? messages.failed_turns(id) : transfers_.failed_turns(Side::send, id)});
}

void Receives::pair(Offer& offer, PeerTransfer& receive) {
  prefetch(receive);  // Another core has made it.
  Failure refusal = check_pair(offer, receive, false);
  if (offer.insisted) receive.insisted = offer.insisted;
  if (!refusal && receive.insisted &&
      (receive.insisted < Route::tcp || receive.insisted > Route::ucx))
    refusal =
        RouteChoice{Route::tcp, "only ipc, tcp and ucx lead to a peer"}.refusal(receive.insisted);
  if (refusal) {
    refuse(offer, refusal);
    return session_.end(receive, refusal);
  }
  offer.receive = receive.shared_from_this();
  receive.serial = offer.serial;
  session_.set_paired(receive);
  receive.partners_place = offer.place;
  // Each side tells of its half, and then looks for the other's. So if this call has not seen the
  // send, the send's call has seen this receive.
  receive.pushes = receive.posting != 0 && offer.can_push &&
                   receive.insisted.value_or(Route::ipc) == Route::ipc &&
                   (offer.expects_partner || !receive.is_in_call);
  if (receive.is_ready && !session_.shares_places()) {
    session_.undecided.push_back(offer.receive);
  } else {
    session_.send_frame({.type = Frame::Type::paired,
                         .pushes = receive.pushes,
                         .serial = offer.serial,
                         .first = receive.posting,
                         .second = receive.posting != 0 ? receive.id : 0});
  }
  if (offer.place.state == Place::State::ready) session_.set_cleared(receive);
}

void Receives::go(PeerTransfer& receive, RouteReason why, std::uint64_t grant) {
  const RouteChoice choice = RouteChoice::of(why);
  if (const Failure refusal = choice.refusal(receive.insisted))
    return session_.abort(receive, refusal);
  session_.set_choice(receive, choice);
  Frame frame{.type = Frame::Type::ready,
              .relayed = choice.relayed,
              .pushes = receive.pushes,
              .serial = receive.serial};
  if (choice.route != Route::tcp) {
    frame.kind = number_of(choice.route);
    if (eager_bytes_ > 0) take_eager(receive);
  }
  if (why > RouteReason::behind_unix) frame.first = static_cast<std::uint64_t>(why);
  if (choice.route == Route::ipc)
    frame.second = receive.pushes ? grant : static_cast<std::uint64_t>(receive.mover);
  session_.send_frame(frame);
}

PeerTransferPtr Receives::take_small(std::uint64_t serial, std::string_view bytes,
                                     std::uint64_t window) {
  require_frame(serial <= last_offered_, "data that it never offered");
  const auto found = offers_.find(serial);
  if (found == offers_.end()) return {};
  Offer& offer = *found->second;
  require_frame(bytes.size() == offer.view.size() && !offer.eager,
                "a chunk of {} bytes for a transfer of {}", bytes.size(), offer.view.size());
  if (offer.receive && offer.receive->choice)
    return offer.receive->choice->route == Route::tcp ? offer.receive : nullptr;
  require_frame(!session_.shares_places() && eager_bytes_ + bytes.size() <= window,
                "data that was not asked for");
  offer.eager.emplace(bytes);
  eager_bytes_ += bytes.size();
  return {};
}

std::optional<std::string> Receives::take_eager(const PeerTransfer& receive) {
  const auto found = offers_.find(receive.serial);
  return found != offers_.end() ? take_eager(*found->second) : std::nullopt;
}

std::optional<std::string> Receives::take_eager(Offer& offer) {
  if (offer.eager) eager_bytes_ -= offer.eager->size();
  return std::exchange(offer.eager, {});
}

void Receives::erase_offer(std::uint64_t serial) {
  const auto found = offers_.find(serial);
  if (found == offers_.end()) return;
  take_eager(*found->second);
  offers_.erase(found);
}

PeerTransferPtr Receives::receive_of(std::uint64_t serial, Route route) {
  require_frame(serial <= last_offered_, "data that it never offered");
  const auto found = offers_.find(serial);
  if (found == offers_.end()) return {};
  const PeerTransferPtr& receive = found->second->receive;
  require_frame(receive && receive->choice && receive->choice->route == route,
                "data that was not asked for");
  return receive;
}

PeerTransfer* Receives::find(std::uint64_t serial) const {
  const auto found = offers_.find(serial);
  return found != offers_.end() ? found->second->receive.get() : nullptr;
}

void Receives::pulled(PeerTransfer& receive) {
  receive.is_pulled = true;
  session_.send_frame({.type = Frame::Type::pulled, .serial = receive.serial});
}

void Receives::landed(PeerTransfer& receive) {
  session_.send_frame({.type = Frame::Type::done, .serial = receive.serial});
  erase_offer(receive.serial);
  session_.end(receive, {});
}

void Receives::send_refusal(std::uint64_t serial, const Failure& cause, bool keeps_turn) {
  session_.send_failure({.type = Frame::Type::refuse,
                         .kind = keeps_turn ? std::uint8_t{1} : std::uint8_t{0},
                         .serial = serial},
                        cause);
}

void Receives::refuse(Offer& offer, const Failure& cause, bool keeps_turn) {
  send_refusal(offer.serial, cause, keeps_turn);
  erase_offer(offer.serial);
}

}  // namespace peerlane::transfer
