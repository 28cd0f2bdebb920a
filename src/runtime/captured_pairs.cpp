#include "runtime/captured_pairs.hpp"

#include <thread>

#include "runtime/transfer_operation.hpp"

namespace peerlane::runtime {
namespace {

/// Only a connection tells whether the peer shares memory, and gives the half its gate.
void await_ipc(transfer::Peer& peer, std::chrono::nanoseconds timeout) {
  const auto limit = std::min<std::chrono::nanoseconds>(timeout, peer.context.own.peer_timeout);
  for (const Time deadline = after(Clock::now(), limit);;
       std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const transfer::Peer::Lock lock(peer);
    const PeerInfo info = peer.info();
    if (peer.connector.connection()) {
      if (info.route == Route::ipc) return;
      raise(Errc::invalid_argument,
            "the stream is being captured, which only the route ipc allows, and {} shares no "
            "memory with this runtime; transfer outside the capture",
            quote(peer.name()));
    }
    const bool is_lost = info.state == PeerState::lost;
    if (Clock::now() < deadline && !(is_lost && peer.context.has_ranks)) continue;
    raise(is_lost ? Errc::peer_lost : Errc::timeout,
          "a captured half needs a connection, and there is none with {}{}; start it first",
          quote(peer.name()), info.reason.empty() ? "" : " [" + info.reason + "]");
  }
}

}  // namespace

Failure LocalCapturedHalf::refuse(const transfer::Half& eager) const {
  Failure refusal =
      side == Side::send ? check_pair(*this, eager, false) : check_pair(eager, *this, false);
  captured->end(refusal);
  return refusal;
}

const device::CapturedHalf* CapturedPairs::post(GraphHalf& half, const transfer::Half& facts) {
  if (half.peer.empty()) return post_local(half, facts);
  post_to_peer(half, facts);
  return nullptr;
}

const device::CapturedHalf* CapturedPairs::post_local(GraphHalf& half,
                                                      const transfer::Half& facts) {
  const auto own = std::make_shared<LocalCapturedHalf>(LocalCapturedHalf{
      facts, half.captured, make_pinned<kernels::Gate>(*devices_[facts.device_index]), {}});
  own->captured->set_gate(own->gate);
  half.stop = [this, own](const Failure& cause) {
    const Scheduler::Section section(scheduler_);
    coordinator_.withdraw(*own, cause);
    own->captured->end(cause);
    if (own->partner) std::exchange(own->partner, {})->end(cause);
  };

  LocalCapturedHalf other;  // A copy, since its graph may end meanwhile.
  {
    const Scheduler::Section section(scheduler_);
    const auto [waiting, failed_turn] = coordinator_.matcher(own->space).offer(*own);
    if (failed_turn) own->captured->end(transfer::late_partner(failed_turn, own->id));
    if (waiting == nullptr) return nullptr;
    if (!waiting->is_captured) {
      section.graph().fail(static_cast<TransferOperation&>(*waiting), own->refuse(*waiting));
      return nullptr;
    }
    auto& partner = static_cast<LocalCapturedHalf&>(*waiting);
    partner.partner = own->captured;
    own->partner = partner.captured;
    other = partner;
  }
  const bool sends = own->side == Side::send;
  if (const Failure refusal = attempt([&] { bind(sends ? *own : other, sends ? other : *own); }))
    half.stop(refusal);
  return other.captured.get();
}

// The stage is the receiver's if the sender's GPU can write there, and else pinned.
void CapturedPairs::bind(const LocalCapturedHalf& send, const LocalCapturedHalf& receive) {
  transfer::RouteChoice choice;
  if (const Failure refusal = coordinator_.choose(send, receive, false, choice)) raise(refusal);
  const auto stage = allocate_for_graph(
      *devices_[receive.device_index],
      choice.route == Route::direct ? backend::Space::device : backend::Space::pinned,
      std::max<std::uint64_t>(send.view.size(), 1));
  const auto hold = std::make_shared<std::array<std::shared_ptr<const void>, 3>>(
      std::array<std::shared_ptr<const void>, 3>{stage, send.gate, receive.gate});
  receive.captured->bind(address_of(stage.get()), send.captured->gate(), hold);
  send.captured->bind(address_of(stage.get()), receive.captured->gate(), hold);
}

void CapturedPairs::post_to_peer(GraphHalf& half, const transfer::Half& facts) {
  const transfer::PeerPtr peer = peers_.find(half.peer, facts.space);
  if (!peer) transfer::raise_unknown_peer(half.peer);
  if (facts.insisted.value_or(Route::ipc) != Route::ipc)
    raise(Errc::invalid_argument,
          "the stream is being captured, which only the route ipc allows; leave `.route` out");
  await_ipc(*peer, half.timeout);

  const auto transfer = std::make_shared<transfer::PeerTransfer>();
  static_cast<transfer::Half&>(*transfer) = facts;
  transfer->insisted = Route::ipc;
  transfer->peer = half.peer;
  transfer->server = &devices_[facts.device_index]->server;
  transfer->captured = half.captured;
  const auto connection = peer->prepare(*transfer);
  if (half.captured->gate() == 0)
    raise(Errc::peer_lost, "the connection with {} has just been lost; capture again",
          quote(half.peer));
  peer->offer(transfer, {});
  half.stop = [peer, transfer](const Failure& cause) {
    if (peer->abort(*transfer, cause)) peer->flush();
  };
  peer->commit(transfer, connection);
}

}  // namespace peerlane::runtime
