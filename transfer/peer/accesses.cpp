#include "transfer/peer/accesses.hpp"

#include "transfer/peer/layout.hpp"
#include "transfer/peer/session.hpp"

namespace peerlane::transfer {

using Phase = Access::Phase;

Failure notification_failure(const Failure& cause) {
  return make_failure(cause->code(), "its bytes have landed, but its notification failed: {}",
                      cause->what());
}

void Accesses::offer(const PeerTransferPtr& half, const Failure& refusal) {
  session_.open(half);
  if (refusal) return session_.end(*half, refusal);
  if (session_.is_connected()) begin(*half);
}

void Accesses::begin(PeerTransfer& half) {
  const detail::Exposed& exposed = *half.access->remote.exposed;
  half.incarnation = session_.peers_incarnation();
  if (half.is_look_up()) return ask(half, {.type = Frame::Type::look_up}, exposed.name);
  if (exposed.incarnation != half.incarnation)
    return session_.end(half,
                        make_failure(Errc::not_found,
                                     "{} has restarted since it exposed that, or was removed; "
                                     "get a new Remote from remote()",
                                     quote(session_.peer())));
  if (half.is_ready) return open_gate(half);
  session_.accessing.push_back(half.shared_from_this());
}

void Accesses::open_gate(PeerTransfer& half) {
  if (half.is_look_up()) return;
  half.is_ready = true;
  if (!session_.is_connected()) return;
  half.access->is_under_way = true;
  ++under_way_;
  session_.accessing.push_back(half.shared_from_this());
}

void Accesses::ask(PeerTransfer& half, Frame frame, std::string_view body) {
  half.access->phase = Phase::asked;
  asked_[half.serial = frame.serial = ++last_number_] = &half;
  session_.send_frame(frame, body);
}

void Accesses::decline(PeerTransfer& half) {
  if (half.is_look_up()) return session_.end(half, {});
  half.access->phase = Phase::declined;
  if (half.is_ready) ask_owner(half);
}

void Accesses::ask_owner(PeerTransfer& half) {
  const detail::Exposed& exposed = half.access->exposed();
  std::string view;
  if (const Failure refusal = attempt([&] { view = encode_view(half.access->remote.bytes); }))
    return session_.end(half, refusal);
  const Frame frame{.type = half.side == Side::send ? Frame::Type::put : Frame::Type::get,
                    .first = exposed.id,
                    .second = exposed.size};
  if (half.side == Side::receive) return ask(half, frame, view);
  half.access->phase = Phase::paired;
  session_.sends.offer_one_sided(half, frame, view);
}

void Accesses::take_found(const Frame& frame, std::string_view body) {
  const auto found = asked_.find(frame.serial);
  if (found == asked_.end()) return;
  PeerTransfer& half = *found->second;
  if (frame.error != 0) return abort(half, session_.failure_in(frame, body));
  require_frame(half.is_look_up() && frame.second >> 62 == 0, "a `found` of no look-up");
  Manifest manifest;
  require_frame(!attempt([&] { manifest = Manifest::decode(body, frame.second); }),
                "a malformed manifest");
  asked_.erase(found);
  half.access->found = std::make_shared<const detail::Exposed>(
      detail::Exposed{session_.peer(), half.access->exposed().name, frame.first, frame.second,
                      frame.writable, half.incarnation, std::move(manifest)});
  half.access->phase = Phase::posted;
  half.is_ready = true;
  // Mapping it now leaves the owner nothing to do for the accesses.
  session_.shares_places() ? session_.accessing.push_back(half.shared_from_this()) : decline(half);
}

PeerTransferPtr Accesses::take_get(std::uint64_t number) {
  const auto found = asked_.find(number);
  if (found == asked_.end()) return {};
  PeerTransfer& half = *found->second;
  require_frame(!half.is_look_up(), "bytes for a look-up");
  asked_.erase(found);
  half.access->phase = Phase::paired;
  return half.shared_from_this();
}

void Accesses::abort(PeerTransfer& half, const Failure& cause) {
  switch (half.access->phase) {
    case Phase::paired:
      return half.side == Side::send ? session_.sends.abort(half, cause)
                                     : session_.receives.abort(half, cause);
    case Phase::notifying: return session_.abort(*half.access->notification, cause);
    case Phase::asked:
      asked_.erase(half.serial);
      if (half.is_look_up())
        session_.send_frame({.type = Frame::Type::look_up, .serial = half.serial});
      break;
    default: break;
  }
  session_.end(half, cause);
}

bool Accesses::notifies(PeerTransfer& half, const Failure& outcome) {
  Access& access = *half.access;
  if (!outcome && access.notification && access.phase != Phase::notifying) {
    access.phase = Phase::notifying;
    access.notification->notifies_of = &half;
    if (const Failure refusal = attempt([&] { session_.offer(access.notification, {}); }))
      session_.end(half, notification_failure(refusal));
    return true;
  }
  if (std::exchange(access.is_under_way, false)) --under_way_;
  return false;
}

}  // namespace peerlane::transfer
