#include "transfer/peer/sends.hpp"

#include "transfer/peer/session.hpp"

namespace peerlane::transfer {
namespace {

Frame::Type type_of(bool is_message) {
  return is_message ? Frame::Type::message : Frame::Type::offer;
}

}  // namespace

Sends::Sends(Session& session)
    : session_(session),
      deferred_{Matcher(session.limits().failed_turns, session.own_account),
                Matcher(session.limits().failed_turns, session.own_account)} {}

// The peer's room is shared by a node's clients. Of its second half, none may take more than it
// leaves, so those that have left many turns do not keep the others out.
void Sends::check_room(const PeerTransfer& send) {
  const std::uint64_t limit = session_.limits().failed_turns;
  const Account& account = send.account != nullptr ? *send.account : *session_.own_account;
  const std::uint64_t held = account.turn_records.load(std::memory_order_relaxed);
  const bool has_room = records_.size() < max_records_ / 2 || records_.size() + held < max_records_;
  if ((held < limit && has_room) || records_.contains({send.is_message, send.id}) ||
      deferred(send.is_message).has_line(send.id))
    return;
  raise_out_of_turns(held >= limit ? limit : max_records_ / 2);
}

void Sends::offer(const PeerTransferPtr& send, Failure refusal) {
  if (!send->batch) check_room(*send);  // Its partner is on its way, and counts on it.
  if (!send->is_message) {
    Unpaired& unpaired = unpaired_[send->id];
    if (unpaired.count > 0 && unpaired.device != send->device_index && !mixes_devices_)
      raise_ambiguous(unpaired.device);
    unpaired.device = send->device_index;
    ++unpaired.count;
  }
  message_bytes_ += send->message.size();
  if (const std::uint64_t limit = session_.limits().message_bytes;
      !refusal && send->is_message && message_bytes_ > limit) {
    refusal = make_failure(Errc::resource_limit,
                           "{} bytes of messages would be on their way, and limits.message_bytes "
                           "is {}; wait for earlier ones, or raise it",
                           message_bytes_, limit);
  }
  session_.open(send);
  if (!session_.is_connected()) {
    deferred(send->is_message).take_turn(*send);
    if (refusal) abort(*send, refusal);
  } else if (refusal) {
    announce_failed(*send, send->is_message, refusal);
    end(*send, refusal);
  } else {
    announce(*send);
  }
}

std::uint64_t Sends::next_serial(Frame::Type type, std::uint64_t id, Failure failure) {
  unanswered_.push_back({type, id, std::move(failure)});
  return ++last_sent_;
}

void Sends::acknowledge(std::uint64_t serial) {
  while (!unanswered_.empty() && last_sent_ - unanswered_.size() < serial) unanswered_.pop_front();
}

void Sends::announce(PeerTransfer& send) {
  send.serial = next_serial(type_of(send.is_message), send.id);
  open_[send.serial] = &send;
  if (!send.is_message) session_.send_place(send.place, send.device_index);
  const Frame frame{.type = type_of(send.is_message),
                    .kind = send.insisted ? number_of(*send.insisted) : std::uint8_t{0},
                    .only_if_awaited = send.only_if_awaited,
                    .pushes = send.pushes,
                    .is_late = send.expects_partner,
                    .captured = send.is_captured,
                    .serial = send.serial,
                    .first = send.id,
                    .second = send.view.size()};
  send.manifest.is_known() ? session_.send_frame(frame, send.manifest.encoded())
                           : session_.send_frame(frame, send.message);
  if (send.place.state != Place::State::behind_stream) send_state(send);
}

void Sends::offer_one_sided(PeerTransfer& send, Frame frame, std::string_view body) {
  frame.serial = send.serial = next_serial(frame.type, frame.first);
  frame.kind = send.insisted ? number_of(*send.insisted) : std::uint8_t{0};
  open_[send.serial] = &send;
  session_.send_place(send.place, send.device_index);
  session_.send_frame(frame, body);
  session_.clear_to_go(send);
}

void Sends::confirm_batch(std::uint64_t id) {
  constexpr Frame::Type type = Frame::Type::batch_verdict;
  session_.send_frame({.type = type, .serial = next_serial(type, id), .first = id});
}

void Sends::announce_failed(const Half& send, bool is_message, const Failure& cause) {
  const Frame::Type type = type_of(is_message);
  session_.send_failure(
      {.type = type, .serial = next_serial(type, send.id, cause), .first = send.id}, cause);
  note_failed_turn(send, is_message);
}

void Sends::ready(PeerTransfer& send) {
  send_state(send);
  session_.set_ready(send);
}

void Sends::send_state(PeerTransfer& send) {
  if (send.is_linked()) return;
  if (send.place.state == Place::State::ready) {
    session_.send_frame({.type = Frame::Type::set, .serial = send.serial});
    if (!session_.shares_places() && !send.is_cleared)
      session_.uncleared.push_back(send.shared_from_this());
  } else if (session_.shares_places()) {
    session_.send_frame({.type = Frame::Type::state,
                         .kind = static_cast<std::uint8_t>(send.place.state),
                         .serial = send.serial});
  }
}

bool Sends::make_eager(PeerTransfer& send, std::uint64_t window) {
  send.is_eager = eager_bytes_ + send.view.size() <= window;
  if (send.is_eager) eager_bytes_ += send.view.size();
  return send.is_eager;
}

void Sends::release_window(const PeerTransfer& send) noexcept {
  if (send.is_eager && !send.choice) eager_bytes_ -= send.view.size();
}

void Sends::take_state(const Frame& frame) {
  const auto state = static_cast<Place::State>(frame.kind);
  if (frame.second == 0) return postings.set_state(frame.first, frame.serial, state);
  if (PeerTransfer* const send = find(frame.second)) send->set_partners_state(state);
}

bool Sends::is_awaited(std::uint64_t id) const {
  const auto found = unpaired_.find(id);
  if (found == unpaired_.end()) return postings.next(id).has_value();
  return found->second.guesses == found->second.count &&
         postings.next(id, found->second.last_guess);
}

const Place* Sends::guess_partner(PeerTransfer& send) {
  Unpaired& unpaired = unpaired_.at(send.id);
  const auto posting = postings.next(send.id, unpaired.last_guess);
  if (!posting || send.posting != 0 || unpaired.guesses + 1 != unpaired.count) return nullptr;
  ++unpaired.guesses;
  send.posting = unpaired.last_guess = posting->number;
  return &posting->place;
}

void Sends::abort(PeerTransfer& send, const Failure& cause) {
  if (send.is_linked()) {
    deferred(send.is_message).withdraw(send, cause);
    return end(send, cause);
  }
  session_.send_failure({.type = Frame::Type::withdraw, .serial = send.serial}, cause);
  if (const std::uint64_t behind = last_sent_ - send.serial; behind < unanswered_.size())
    unanswered_[unanswered_.size() - 1 - behind].failure = cause;
  if (!send.is_paired && !send.is_one_sided()) note_failed_turn(send, send.is_message);
  end(send, cause);
}

void Sends::withdraw_if_unpaired(const PeerTransfer& send) {
  session_.send_failure(
      {.type = Frame::Type::withdraw, .only_if_awaited = true, .serial = send.serial},
      send.closing);
}

void Sends::forget(std::uint64_t id) {
  const Limits& limits = session_.limits();
  if (!session_.is_connected() &&
      unanswered_.size() / 2 >= std::max(limits.failed_turns, limits.pending_operations))
    raise(Errc::resource_limit,
          "{} calls wait for {} to come back; if it will not, call remove_peer()",
          unanswered_.size(), quote(session_.peer()));
  for (const bool is_message : {false, true}) {
    deferred(is_message).forget(id);
    drop_record({is_message, id});
  }
  session_.send_frame(
      {.type = Frame::Type::forget, .serial = next_serial(Frame::Type::forget, id), .first = id});
}

void Sends::forget_all() {
  for (Matcher& matcher : deferred_) matcher.forget_all();
  drop_records();
}

void Sends::restart() {
  forget_all();
  unanswered_.clear();
  last_sent_ = 0;
}

void Sends::resume(std::uint64_t last_taken, std::uint64_t peers_failed_turns) {
  max_records_ = room_for_turns(peers_failed_turns);
  acknowledge(last_taken);
  // The loss has failed each send among them.
  for (std::uint64_t serial = last_sent_ - unanswered_.size(); const auto& each : unanswered_) {
    const Frame frame{.type = each.type, .serial = ++serial, .first = each.id};
    each.failure ? session_.send_failure(frame, each.failure) : session_.send_frame(frame);
  }
  for (const auto& [key, record] : records_) ask_turns(key);
  for (const bool is_message : {false, true}) {
    deferred(is_message).drain([&](Half& send, const Failure& failure) {
      failure ? announce_failed(send, is_message, failure)
              : announce(static_cast<PeerTransfer&>(send));
    });
  }
}

void Sends::take_answer(const Frame& frame, std::string_view body) {
  acknowledge(frame.serial);
  const std::optional<Place> place =
      frame.type == Frame::Type::paired ? postings.take(frame.second, frame.first) : std::nullopt;
  const auto found = open_.find(frame.serial);  // It may have ended on this side meanwhile.
  if (found == open_.end()) return;
  PeerTransfer& send = *found->second;
  if (frame.type == Frame::Type::waiting) {
    if (send.posting != 0) send.seats.clear();  // Its guess was wrong.
    return;
  }
  if (frame.type == Frame::Type::refuse) {
    const Failure cause = session_.failure_in(frame, body);
    if (frame.kind != 0 && !send.is_one_sided()) note_failed_turn(send, send.is_message);
    return end(send, frame.kind != 0 && send.closing ? send.closing : cause);
  }
  if (frame.type == Frame::Type::done) {
    require_frame(send.is_message || send.chunks > 0 || send.is_pulled,
                  "the end of a transfer that was not sent");
    return end(send, {});
  }
  require_frame(!send.is_message && !send.is_cleared, "an answer out of turn");
  if (!send.is_paired) {
    require_frame(!frame.pushes || (send.pushes && place), "a push that cannot be made");
    send.pushes = frame.pushes;
    if (place) send.partners_place = *place;
  }
  set_paired(send);
  if (frame.type != Frame::Type::ready) return;
  require_frame(!frame.pushes || send.pushes, "a push that was not agreed on");
  send.pushes = frame.pushes;
  send.grant = frame.second;
  const Route route = frame.kind == 0 ? Route::tcp : static_cast<Route>(frame.kind - 1);
  require_frame(
      route >= Route::tcp && route <= Route::ucx && send.insisted.value_or(route) == route,
      "the route {}", frame.kind);
  release_window(send);
  session_.set_choice(send, RouteChoice::of(route, frame.relayed, frame.first));
  if (route == Route::ipc && !send.pushes &&
      frame.second <= static_cast<std::uint64_t>(Mover::kernel))
    send.mover = static_cast<Mover>(frame.second);
  session_.set_cleared(send);
}

// A send that is over has said so, ahead of anything that could change its source.
void Sends::take_pulled(const Frame& frame) {
  const auto found = open_.find(frame.serial);
  if (found == open_.end()) return;
  PeerTransfer& send = *found->second;
  require_frame(send.is_ready && send.choice && send.choice->route != Route::tcp &&
                    !std::exchange(send.is_pulled, true),
                "the pull of a send that was not ready for it");
  session_.send_frame({.type = Frame::Type::held, .serial = send.serial});
}

PeerTransfer* Sends::find(std::uint64_t serial) const {
  const auto found = open_.find(serial);
  return found != open_.end() ? found->second : nullptr;
}

Account& Sends::account_of(std::uint64_t serial) const {
  Account* const account = open_.at(serial)->account;
  return account != nullptr ? *account : *session_.own_account;
}

void Sends::set_paired(PeerTransfer& send) {
  if (send.is_paired) return;
  uncount(send);
  session_.set_paired(send);
}

void Sends::uncount(const PeerTransfer& send) {
  if (send.is_message || send.is_paired || send.is_one_sided()) return;
  const auto found = unpaired_.find(send.id);
  if (send.posting != 0) --found->second.guesses;
  if (--found->second.count == 0) unpaired_.erase(found);
}

void Sends::end(PeerTransfer& send, const Failure& outcome) {
  uncount(send);
  release_window(send);
  open_.erase(send.serial);
  message_bytes_ -= std::exchange(send.message, {}).size();
  session_.end(send, outcome);
}

std::uint64_t Sends::failed_turns() const noexcept {
  return recorded_turns_ + deferred_[0].failed_turns(Side::send) +
         deferred_[1].failed_turns(Side::send);
}

Sends::Record& Sends::record_of(Key key, Account* account) {
  Record& record = records_[key];
  if (!record.account) {
    record.account = account != nullptr ? account->shared_from_this() : session_.own_account;
    ++record.account->turn_records;
  }
  return record;
}

// It counts at once, though its receive may have come meanwhile: the peer's answer sets that right.
void Sends::note_failed_turn(const Half& send, bool is_message) {
  ++record_of({is_message, send.id}, send.account).turns;
  ++recorded_turns_;
  ask_turns({is_message, send.id});
}

void Sends::ask_turns(Key key) {
  session_.send_frame({.type = Frame::Type::ask_turns,
                       .kind = key.first ? std::uint8_t{1} : std::uint8_t{0},
                       .first = key.second});
}

void Sends::take_turns(const Frame& frame) {
  const Key key{frame.kind != 0, frame.first};
  if (frame.second == 0) return drop_record(key);
  // This answer may have crossed a `forget`, which has made room that the caller relies on.
  const auto forgets = [&](const Unanswered& each) {
    return each.type == Frame::Type::forget && each.id == frame.first;
  };
  if (!records_.contains(key) && std::ranges::any_of(unanswered_, forgets)) return;
  recorded_turns_ += frame.second - std::exchange(record_of(key, nullptr).turns, frame.second);
}

void Sends::drop_record(Key key) {
  const auto found = records_.find(key);
  if (found == records_.end()) return;
  --found->second.account->turn_records;
  recorded_turns_ -= found->second.turns;
  records_.erase(found);
}

void Sends::drop_records() noexcept {
  for (const auto& [key, record] : records_) --record.account->turn_records;
  records_.clear();
  recorded_turns_ = 0;
}

}  // namespace peerlane::transfer
