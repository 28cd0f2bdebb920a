#include "transfer/peers/session.hpp"

#include "base/log.hpp"
#include "base/prefetch.hpp"
#include "transfer/coordinator.hpp"

namespace peerlane::transfer {
namespace {

using Type = Frame::Type;

static_assert(static_cast<int>(Route::ucx) == 4 && static_cast<int>(Errc::shutting_down) == 14,
              "the wire has these numbers");

std::uint8_t number_of(Route route) {
  return static_cast<std::uint8_t>(static_cast<int>(route) + 1);
}

/// Whether it counts in `Hub::draining`.
bool drains(const Exchange& half) { return half.is_ready && half.is_cleared; }

}  // namespace

Session::Session(Hub& hub, std::string peer)
    : hub_(hub),
      peer_(std::move(peer)),
      transfers_(hub.limits.failed_turns),
      messages_(hub.limits.failed_turns) {}

void Session::say(Frame frame, std::string_view body) {
  frame.length = static_cast<std::uint32_t>(body.size());
  outbox.append(frame.text()).append(body);
}

void Session::say_failure(Frame frame, const Failure& cause) {
  frame.error = static_cast<std::uint8_t>(cause->code());
  say(frame, std::string_view(cause->what()).substr(0, Frame::longest_text));
}

Failure Session::failure_in(const Frame& frame, std::string_view body) const {
  auto code = static_cast<Errc>(frame.error);
  require_frame(frame.error != 0, "a failure without a code");
  if (code > Errc::shutting_down) code = Errc::unavailable;
  // Here, these two would speak of this runtime.
  if (code == Errc::device_lost || code == Errc::shutting_down) code = Errc::peer_lost;
  return make_failure(code, "its partner on {} failed: {}",
                      peer_.empty() ? "this runtime" : quote(peer_),
                      quote(body, Frame::longest_text));
}

void Session::offer(const ExchangePtr& half, const Failure& refusal) {
  half->side == Side::send ? offer_send(half, refusal) : offer_receive(half, refusal);
  used_ = true;
}

void Session::offer_send(const ExchangePtr& send, Failure refusal) {
  if (!send->is_message) {
    Unpaired& unpaired = unpaired_[send->id];
    if (unpaired.count > 0 && unpaired.device != send->device_index)
      raise_ambiguous(unpaired.device);
    unpaired = {send->device_index, unpaired.count + 1};
  }
  sent_message_bytes_ += send->message.size();
  if (!refusal && sent_message_bytes_ > hub_.limits.message_bytes) {
    refusal = make_failure(Errc::resource_limit,
                           "{} bytes of messages would be on their way, and limits.message_bytes "
                           "is {}; wait for earlier ones, or raise it",
                           sent_message_bytes_, hub_.limits.message_bytes);
  }
  send->session = this;
  send->serial = ++last_sent_;
  open_.insert(send);
  sends_[send->serial] = send.get();

  const Frame frame{.type = send->is_message ? Type::message : Type::offer,
                    .kind = send->insisted ? number_of(*send->insisted) : std::uint8_t{0},
                    .only_if_awaited = send->only_if_awaited,
                    .serial = send->serial,
                    .first = send->id,
                    .second = send->view.size()};
  if (!refusal) return say(frame, send->message);
  say_failure(frame, refusal);
  end(*send, refusal);
}

void Session::offer_receive(const ExchangePtr& receive, const Failure& refusal) {
  const auto [partner, failed_turn] = matcher_for(receive->is_message).offer(*receive);
  receive->session = this;
  open_.insert(receive);
  if (failed_turn) return end(*receive, refusal ? refusal : late_partner(failed_turn, receive->id));
  if (partner == nullptr) {
    if (refusal) abort(*receive, refusal);
    return;
  }
  auto& offer = static_cast<Offer&>(*partner);
  if (!refusal) return pair(offer, *receive);
  refuse(offer, refusal);
  end(*receive, refusal);
}

void Session::ready(Exchange& half) {
  half.is_ready = true;
  if (half.side == Side::send)
    shares_sources_ ? say_source(half) : say({.type = Type::set, .serial = half.serial});
  if (half.side == Side::receive && half.is_paired && !shares_sources_)
    undecided.push_back(half.shared_from_this());
  if (drains(half)) begin(half);
}

void Session::clear(Exchange& half) {
  if (!std::exchange(half.is_cleared, true) && drains(half)) begin(half);
}

void Session::begin(Exchange& half) {
  ++hub_.draining;
  if (half.side == Side::send) cleared.push_back(half.shared_from_this());
  if (half.side == Side::receive && shares_sources_) undecided.push_back(half.shared_from_this());
}

void Session::share_sources() {
  shares_sources_ = true;
  std::vector<std::pair<std::uint64_t, Exchange*>> sends(sends_.begin(), sends_.end());
  std::sort(sends.begin(), sends.end());
  for (const auto& [serial, send] : sends) {
    if (send->is_ready) say_source(*send);
  }
}

void Session::say_source(const Exchange& send) {
  Frame frame{.type = Type::source, .serial = send.serial};
  if (const Pattern* const pattern = send.view.pattern.get(); !send.segments.empty()) {
    frame.kind = static_cast<std::uint8_t>(pattern != nullptr ? Source::Kind::layout
                                                              : Source::Kind::segment);
    frame.first = pattern != nullptr ? pattern->identity : send.segments[0].id;
    frame.second = send.view.range.begin - (pattern != nullptr ? 0 : send.segments[0].extent.begin);
  }
  say(frame, std::string(1, static_cast<char>(send.device_index)));
}

void Session::go(Exchange& receive, Why why) {
  const Passage passage = Passage::of(why);
  if (receive.insisted && receive.insisted != passage.route)
    return abort(receive, route_refused(*receive.insisted, passage.reason));
  set_passage(receive, passage);
  Frame frame{.type = Type::ready, .relayed = passage.relayed, .serial = receive.serial};
  if (passage.route != Route::tcp) frame.kind = number_of(passage.route);
  if (why > Why::behind_unix) frame.first = static_cast<std::uint64_t>(why);
  if (passage.route == Route::ipc) frame.second = static_cast<std::uint64_t>(receive.mover);
  say(frame);
}

void Session::set_passage(Exchange& half, const Passage& passage) {
  half.passage = passage;
  if (!passage.fallback || !logged_.emplace(half.side, half.device_index, passage.reason).second)
    return;
  log::warning(fmt::format("transfers of device {} {} {} take a slower way, by {}: {}",
                           half.device_index, half.side == Side::send ? "to" : "from", quote(peer_),
                           to_string(passage.route), passage.reason));
}

void Session::abort(Exchange& half, const Failure& cause) {
  if (half.session == nullptr) return;
  if (half.side == Side::send) {
    say_failure({.type = Type::withdraw, .serial = half.serial}, cause);
  } else if (half.is_linked()) {
    matcher_for(half.is_message).withdraw(half, cause);
  } else {
    refuse(*offers_.at(half.serial), cause);
  }
  end(half, cause);
}

void Session::forget(std::uint64_t id) {
  transfers_.forget(id);
  messages_.forget(id);
  if (!peer_.empty()) say({.type = Type::forget, .first = id});
}

void Session::abort_all(const Failure& cause) {
  for (const ExchangePtr& half : std::vector(open_.begin(), open_.end())) abort(*half, cause);
}

void Session::lose(const Failure& cause) {
  abort_all(cause);
  outbox = {};
  cleared.clear();
  undecided.clear();
}

void Session::handle(const Frame& frame, std::string_view body) {
  switch (frame.type) {
    case Type::heartbeat: return;
    case Type::offer:
    case Type::message: return take_offer(frame, body);
    case Type::waiting:
    case Type::paired:
    case Type::ready:
    case Type::done:
    case Type::refuse: return take_answer(frame, body);
    case Type::withdraw: return take_withdrawal(frame, body);
    case Type::set:
    case Type::source: return take_source(frame, body);
    case Type::pulled:
    case Type::held: return take_holding(frame);
    case Type::forget: transfers_.forget(frame.first); return messages_.forget(frame.first);
    default:
      require_frame(frame.type >= Frame::first_optional, "a frame of type {}",
                    static_cast<int>(frame.type));
  }
}

// A `set` may have been waiting since before the connection, and then a `source` follows it.
void Session::take_source(const Frame& frame, std::string_view body) {
  const bool is_source = frame.type == Type::source;
  require_frame(!is_source || (shares_sources_ && !body.empty()), "a source out of place");
  const auto found = offers_.find(frame.serial);
  if (found == offers_.end() || found->second->is_set || is_source != shares_sources_) return;
  Offer& offer = *found->second;
  offer.is_set = true;
  if (is_source)
    offer.source = {static_cast<Source::Kind>(frame.kind), static_cast<std::uint8_t>(body[0]),
                    frame.first, frame.second};
  if (!offer.receive) return;
  offer.receive->source = offer.source;
  clear(*offer.receive);
}

// A send that is over has said so, ahead of anything that could change its source.
void Session::take_holding(const Frame& frame) {
  if (frame.type == Type::held) {
    const auto offer = offers_.find(frame.serial);
    if (offer == offers_.end()) return;
    const ExchangePtr receive = offer->second->receive;
    require_frame(receive && receive->is_pulled, "a confirmation of what was not pulled");
    landed(*receive);
  } else if (const auto found = sends_.find(frame.serial); found != sends_.end()) {
    Exchange& send = *found->second;
    require_frame(send.is_ready && send.passage && send.passage->route != Route::tcp &&
                      !std::exchange(send.is_pulled, true),
                  "the pull of a send that was not ready for it");
    say({.type = Type::held, .serial = send.serial});
  }
}

void Session::take_offer(const Frame& frame, std::string_view body) {
  ++last_offered_;
  require_frame(frame.serial == last_offered_, "the serial {} in place of {}", frame.serial,
                last_offered_);
  const bool is_message = frame.type == Type::message;
  Failure failure = frame.error != 0 ? failure_in(frame, body) : nullptr;
  Offer& offer = *(offers_[frame.serial] = std::make_unique<Offer>());
  offer.serial = frame.serial;
  offer.is_message = is_message;
  offer.id = frame.first;
  offer.view.range.end = frame.second;
  if (frame.kind != 0) offer.insisted = static_cast<Route>(frame.kind - 1);
  if (is_message && !failure) offer.message = body;
  kept_message_bytes_ += offer.message.size();

  // Its call has returned, so it must have its turn even past the limit; but not without end.
  Matcher& matcher = matcher_for(is_message);
  if (matcher.records() > 1024 && (matcher.records() - 1024) / 2 > hub_.limits.failed_turns)
    raise(Errc::resource_limit,
          "its failed sends have left {} records of turns, twice limits.failed_turns; call "
          "forget(id, peer) sooner",
          matcher.records());
  const auto [partner, failed_turn] = matcher.take_turn(offer);
  if (failed_turn) return refuse(offer, late_partner(failed_turn, offer.id));
  if (!failure && partner == nullptr && frame.only_if_awaited)
    failure = make_failure(Errc::resource_limit,
                           "the sender's queue is at its limit and not draining, and no receive "
                           "waits; post the partners that pending() shows");
  if (!failure && partner == nullptr &&
      (offers_.size() > hub_.limits.pending_operations ||
       (is_message && kept_message_bytes_ > hub_.limits.message_bytes))) {
    failure = make_failure(Errc::resource_limit,
                           "{} sends and {} bytes of messages wait to be received, which is past "
                           "the receiver's limits.pending_operations or "
                           "limits.message_bytes; receive them, or raise that",
                           offers_.size(), kept_message_bytes_);
  }
  if (failure) {
    partner != nullptr ? end(static_cast<Exchange&>(*partner), failure)
                       : matcher.withdraw(offer, failure);
    return refuse(offer, failure);
  }
  if (is_message || partner == nullptr)
    say({.type = is_message ? Type::done : Type::waiting, .serial = offer.serial});
  if (partner != nullptr) pair(offer, static_cast<Exchange&>(*partner));
}

void Session::take_answer(const Frame& frame, std::string_view body) {
  last_answered_ = std::max(last_answered_, frame.serial);
  const auto found = sends_.find(frame.serial);  // It may have ended on this side meanwhile.
  if (found == sends_.end() || frame.type == Type::waiting) return;
  Exchange& send = *found->second;
  if (frame.type == Type::refuse) return end(send, failure_in(frame, body));
  if (frame.type == Type::done) {
    require_frame(
        send.is_message || ((send.chunks > 0 || send.is_pulled) && send.copies_under_way == 0),
        "the end of a transfer that was not sent");
    return end(send, {});
  }
  require_frame(!send.is_message && !send.is_cleared, "an answer out of turn");
  set_paired(send);
  if (frame.type != Type::ready) return;
  const Route route = frame.kind == 0 ? Route::tcp : static_cast<Route>(frame.kind - 1);
  require_frame(
      route >= Route::tcp && route <= Route::ucx && send.insisted.value_or(route) == route,
      "the route {}", frame.kind);
  set_passage(send, Passage::of(route, frame.relayed, frame.first));
  if (route == Route::ipc && frame.second <= static_cast<std::uint64_t>(Mover::kernel))
    send.mover = static_cast<Mover>(frame.second);
  clear(send);
}

void Session::take_withdrawal(const Frame& frame, std::string_view body) {
  const Failure cause = failure_in(frame, body);
  const auto found = offers_.find(frame.serial);
  if (found == offers_.end()) return;
  Offer& offer = *found->second;
  offer.receive ? end(*offer.receive, cause) : matcher_for(offer.is_message).withdraw(offer, cause);
  drop(offer);
}

void Session::pair(Offer& offer, Exchange& receive) {
  prefetch(receive);  // Another core has made it.
  if (receive.is_message) {
    receive.message = offer.message;
    drop(offer);
    return end(receive, {});
  }
  Failure refusal = check_pair(offer, receive, false);
  if (offer.insisted) receive.insisted = offer.insisted;
  if (!refusal && receive.insisted &&
      (receive.insisted < Route::tcp || receive.insisted > Route::ucx))
    refusal = route_refused(*receive.insisted, "only ipc, tcp and ucx lead to a peer");
  if (refusal) {
    refuse(offer, refusal);
    return end(receive, refusal);
  }
  offer.receive = receive.shared_from_this();
  receive.serial = offer.serial;
  set_paired(receive);
  receive.source = offer.source;
  if (receive.is_ready && !shares_sources_) {
    undecided.push_back(offer.receive);
  } else {
    say({.type = Type::paired, .serial = offer.serial});
  }
  if (offer.is_set) clear(receive);
}

ExchangePtr Session::receive_of(std::uint64_t serial, Route route) {
  require_frame(serial <= last_offered_, "data that it never offered");
  const auto found = offers_.find(serial);
  if (found == offers_.end()) return {};
  const ExchangePtr& receive = found->second->receive;
  require_frame(receive && receive->passage && receive->passage->route == route,
                "data that was not asked for");
  return receive;
}

const Exchange* Session::ready_send(std::uint64_t serial) const {
  const auto found = sends_.find(serial);
  if (found == sends_.end()) return nullptr;
  require_frame(found->second->is_ready, "an ask about a send that is not ready");
  return found->second;
}

void Session::pulled(Exchange& receive) {
  receive.is_pulled = true;
  say({.type = Type::pulled, .serial = receive.serial});
}

void Session::landed(Exchange& receive) {
  say({.type = Type::done, .serial = receive.serial});
  drop(*offers_.at(receive.serial));
  end(receive, {});
}

void Session::refuse(Offer& offer, const Failure& cause) {
  say_failure({.type = Type::refuse, .serial = offer.serial}, cause);
  drop(offer);
}

void Session::drop(Offer& offer) {
  kept_message_bytes_ -= offer.message.size();
  offers_.erase(std::uint64_t{offer.serial});
}

void Session::set_paired(Exchange& half) {
  if (half.is_paired) return;
  uncount(half);
  half.is_paired = true;
  half.paired_at = Clock::now();
}

void Session::uncount(const Exchange& send) {
  if (send.side == Side::send && !send.is_message && !send.is_paired &&
      --unpaired_[send.id].count == 0)
    unpaired_.erase(send.id);
}

void Session::end(Exchange& half, const Failure& outcome) {
  const ExchangePtr kept = half.shared_from_this();
  if (drains(half)) --hub_.draining;
  uncount(half);
  if (half.side == Side::send) {
    sends_.erase(half.serial);
    sent_message_bytes_ -= std::exchange(half.message, {}).size();
  }
  half.session = nullptr;
  half.is_over.store(true, std::memory_order_relaxed);
  if (half.copies_under_way > 0) half.endpoint->drop_abandoned();
  half.outcome = outcome;
  open_.erase(kept);
  hub_.finish_if_quiet(half);
}

}  // namespace peerlane::transfer
