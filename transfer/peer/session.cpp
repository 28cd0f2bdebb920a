#include "transfer/peer/session.hpp"

#include "base/log.hpp"
#include "device/captured_half.hpp"

namespace peerlane::transfer {
namespace {

using Type = Frame::Type;

/// A `dependency_failed` that came from a peer. It may cross many more, so only its first cause is
/// passed on: a text that grew with each hop would push that out of the frame.
struct RelayedFailure final : Error {
  RelayedFailure(const std::string& message, std::string_view cause)
      : Error(Errc::dependency_failed, message), first_cause(cause) {}

  std::string first_cause;
};

/// Whether it counts in `under_way`.
bool drains(const PeerTransfer& half) { return half.is_ready && half.is_cleared; }

}  // namespace

Session::Session(std::string name, std::string peer, const Limits& limits,
                 std::uint64_t incarnation_before)
    : name_(std::move(name)),
      peer_(std::move(peer)),
      limits_(limits),
      incarnation_(incarnation_before) {}

void Session::send_frame(Frame frame, std::string_view body) {
  if (!is_connected()) return;
  frame.length = static_cast<std::uint32_t>(body.size());
  outbox.reserve(outbox.size() + sizeof frame + body.size());  // All of it, or nothing.
  outbox.append(frame.text()).append(body);
}

void Session::send_failure(Frame frame, const Failure& cause) {
  frame.error = static_cast<std::uint8_t>(cause->code());
  std::string text = cause->what();
  if (const auto* const relayed = dynamic_cast<const RelayedFailure*>(cause.get())) {
    text = relayed->first_cause;
  } else if (cause->code() == Errc::dependency_failed) {
    text = fmt::format("on {}, {}", name_, text);
  }
  send_frame(frame, std::string_view(text).substr(0, Frame::longest_text));
}

Failure Session::failure_in(const Frame& frame, std::string_view body) const {
  auto code = static_cast<Errc>(frame.error);
  require_frame(frame.error != 0, "a failure without a code");
  if (code > Errc::shutting_down) code = Errc::unavailable;
  // Here, these two would speak of this runtime.
  if (code == Errc::device_lost || code == Errc::shutting_down) code = Errc::peer_lost;
  const std::string text =
      fmt::format("its partner on {} failed: {}", peer_.empty() ? "this runtime" : quote(peer_),
                  quote(body, Frame::longest_text));
  if (code == Errc::dependency_failed) return std::make_shared<const RelayedFailure>(text, body);
  return std::make_shared<const Error>(code, text);
}

void Session::offer(const PeerTransferPtr& half, const Failure& refusal) {
  if (half->access) return accesses.offer(half, refusal);
  Failure failure = refusal;
  if (half->batch && (!is_connected() || half->incarnation != incarnation_)) {
    if (!failure)
      failure =
          make_failure(Errc::peer_lost, "the link with {} was lost; post both again", quote(peer_));
    // No other incarnation knows of its batch, so no partner would ever take its turn.
    if (id_ == 0 || half->incarnation != incarnation_) return open(half), end(*half, failure);
  }
  half->side == Side::send ? sends.offer(half, failure) : receives.offer(half, failure);
}

void Session::open_gate(PeerTransfer& half) {
  half.stamp(half.ready_at);
  half.access ? accesses.open_gate(half) : clear_to_go(half);
}

// A peer reads a stage on the device as a whole, and gets a pinned one piece by piece.
void Session::clear_to_go(PeerTransfer& half) {
  const bool fills_stage = half.side == Side::send && half.stage;
  if (fills_stage) unstaged.push_back(half.shared_from_this());
  if (!fills_stage || !half.stage.is_lent()) ready(half);
}

void Session::hold_back(PeerTransfer& half) {
  half.place.state = Place::State::held_back;
  if (half.access) return;  // The owner hears of it only once it is ready.
  half.side == Side::send ? sends.send_state(half) : receives.send_state(half);
}

void Session::send_place(const Place& place, std::size_t device) {
  if (!shares_places_) return;
  const auto index = static_cast<char>(device);
  send_frame({.type = Frame::Type::place,
              .kind = static_cast<std::uint8_t>(place.kind),
              .staged = place.is_staged,
              .first = place.id,
              .second = place.offset},
             {&index, 1});
}

void Session::ready(PeerTransfer& half) {
  half.place.state = Place::State::ready;
  half.side == Side::send ? sends.ready(half) : receives.ready(half);
}

void Session::abort(PeerTransfer& half, const Failure& cause) {
  if (half.session == nullptr) return;
  if (half.access) return accesses.abort(half, cause);
  half.side == Side::send ? sends.abort(half, cause) : receives.abort(half, cause);
}

void Session::abort_all(const Failure& cause) {
  for (const PeerTransferPtr& half : std::vector(open_.begin(), open_.end())) abort(*half, cause);
}

Time Session::give_up_to(Time time, const Failure& cause) {
  Time next = never;
  for (const PeerTransferPtr& half : std::vector(open_.begin(), open_.end())) {
    if (half->awaits_lost_peer) continue;
    half->posted <= time ? abort(*half, cause) : void(next = std::min(next, half->posted));
  }
  return next;
}

// A sender learns of its pairing a round trip late, so only the peer can tell.
bool Session::wind_up(PeerTransfer& half, const Failure& cause) {
  const bool has_partner = half.is_paired || (half.access && !half.is_look_up());
  if (!is_connected() || (half.side == Side::receive && !has_partner)) return false;
  half.closing = cause;
  if (!has_partner && !half.is_message) sends.withdraw_if_unpaired(half);
  return true;
}

void Session::forget(std::uint64_t id) {
  sends.forget(id);
  receives.forget(id);
}

Resumption Session::resumption() const {
  return {id_, receives.last_offered(), sends.last_sent(), limits().failed_turns,
          limits().pending_operations};
}

// A connection may end after only one side has taken it up. The other then lacks the session
// without having restarted, and has taken nothing of it: so all is said again from the start.
void Session::connect(const Resumption& other, std::uint64_t token, bool shares_places) {
  const bool resumes = id_ != 0 && other.session == id_;
  if (!resumes && is_confirmed_) {
    sends.restart();
    receives.restart();
  }
  if (!resumes && (is_confirmed_ || id_ == 0)) ++incarnation_;
  if (!resumes) id_ = token;
  is_confirmed_ = resumes;
  state_ = State::resuming;
  shares_places_ = shares_places;
  receives.resume(resumes || other.session == 0 ? other.last_sent : 0, other.pending_operations);
  sends.resume(resumes ? other.last_offered : 0, other.failed_turns);
  std::vector<PeerTransferPtr> waiting;
  std::ranges::copy_if(open_, std::back_inserter(waiting),
                       [](const PeerTransferPtr& half) { return half->access.has_value(); });
  std::ranges::sort(waiting, {}, [](const PeerTransferPtr& half) { return half->posted; });
  for (const PeerTransferPtr& half : waiting) accesses.begin(*half);
}

void Session::disconnect(const Failure& cause) {
  abort_all(cause);
  receives.lose(cause);
  sends.postings.clear();
  accesses.disconnect();
  serving.disconnect();
  batches.disconnect();
  state_ = State::disconnected;
  outbox = std::string();
  unstaged.clear();
  paired.clear();
  cleared.clear();
  uncleared.clear();
  undecided.clear();
  accessing.clear();
}

bool Session::handle(const Frame& frame, std::string_view body) {
  is_confirmed_ = true;
  switch (frame.type) {
    case Type::heartbeat: break;
    case Type::offer:
    case Type::put:
    case Type::got:
    case Type::message:
    case Type::forget: receives.take_next(frame, body); break;
    case Type::waiting:
    case Type::paired:
    case Type::ready:
    case Type::done:
    case Type::refuse: sends.take_answer(frame, body); break;
    case Type::withdraw: receives.take_withdrawal(frame, body); break;
    case Type::set: receives.take_set(frame); break;
    case Type::place:
      require_frame(shares_places_ && body.size() == 1, "a place out of place");
      next_place_ = {static_cast<Place::Kind>(frame.kind),
                     static_cast<std::uint8_t>(body[0]),
                     frame.staged,
                     {},
                     frame.first,
                     frame.second};
      break;
    case Type::posted:
      require_frame(shares_places_, "a `posted` out of place");
      sends.postings.add(frame.first, frame.serial, take_place());
      break;
    case Type::unposted: sends.postings.take(frame.first, frame.serial); break;
    case Type::state: frame.pushes ? sends.take_state(frame) : receives.take_state(frame); break;
    case Type::pulled: sends.take_pulled(frame); break;
    case Type::held: receives.take_held(frame); break;
    case Type::ask_turns: receives.send_turns(frame.kind != 0, frame.first); break;
    case Type::turns: sends.take_turns(frame); break;
    case Type::look_up: serving.take_look_up(frame, body); break;
    case Type::get: serving.take_get(frame, body); break;
    case Type::batch: batches.take_proposal(frame, body); break;
    case Type::batch_answer: batches.take_answer(frame); break;
    case Type::batch_verdict:
      frame.serial != 0 ? receives.take_next(frame, body) : batches.take_verdict(frame);
      break;
    case Type::found: accesses.take_found(frame, body); break;
    default: return false;
  }
  return true;
}

void Session::set_caught_up() {
  state_ = State::connected;
  batches.drop_unconfirmed();
}

void Session::open(const PeerTransferPtr& half) {
  half->session = this;
  open_.insert(half);
}

void Session::set_paired(PeerTransfer& half) {
  if (shares_places_) paired.push_back(half.shared_from_this());
  half.is_paired = true;
  half.paired_at = Clock::now();
  half.session_id = id_;
  half.incarnation = incarnation_;
}

void Session::set_choice(PeerTransfer& half, const RouteChoice& choice) {
  half.choice = choice;
  if (!choice.fallback ||
      !fallbacks_.is_new(static_cast<std::size_t>(half.side), half.device_index, choice.reason))
    return;
  log::warning(fmt::format("transfers of device {} {} {} take a slower way, by {}: {}",
                           half.device_index, half.side == Side::send ? "to" : "from", quote(peer_),
                           to_string(choice.route), choice.reason));
}

void Session::set_ready(PeerTransfer& half) {
  half.is_ready = true;
  if (half.stage) half.stamp(half.ready_at);
  if (drains(half)) begin(half);
}

void Session::set_cleared(PeerTransfer& half) {
  if (!std::exchange(half.is_cleared, true) && drains(half)) begin(half);
}

void Session::unset_cleared(PeerTransfer& half) {
  if (drains(half)) --draining_;
  half.is_cleared = false;
  half.choice.reset();
}

void Session::begin(PeerTransfer& half) {
  ++draining_;
  half.stamp(half.begun_at);
  if (half.side == Side::send) cleared.push_back(half.shared_from_this());
  if (half.side == Side::receive && shares_places_) undecided.push_back(half.shared_from_this());
}

void Session::end(PeerTransfer& half, const Failure& outcome) {
  if (drains(half)) --draining_;
  half.is_cleared = false;
  if (half.access && accesses.notifies(half, outcome)) return;
  if (half.is_served) serving.forget(half);
  half.session = nullptr;
  half.is_over.store(outcome != nullptr, std::memory_order_relaxed);
  if (half.side == Side::receive && half.posting != 0 && !half.is_paired)
    send_frame({.type = Frame::Type::unposted, .serial = half.posting, .first = half.id});
  half.outcome = outcome;
  if (half.is_captured) half.captured->end(outcome);
  open_.erase(ended.emplace_back(half.shared_from_this()));
  if (half.notifies_of != nullptr)
    end(*half.notifies_of, outcome ? notification_failure(outcome) : nullptr);
}

}  // namespace peerlane::transfer
