#include "runtime/peer_operation.hpp"

#include "scheduler/device_state.hpp"
#include "transfer/peer/batches.hpp"
#include "transfer/peer/poller.hpp"

namespace peerlane::runtime {

PeerOperation::PeerOperation(scheduler::OperationStore& store, DeviceState& where, Side which,
                             std::uint64_t number, backend::Reach memory, Selection bytes,
                             const TransferOptions& options, const Tenant* client)
    : TransferOperation(where, which, number, memory, std::move(bytes), options, client),
      peer_transfer(store.make_part<transfer::PeerTransfer>()) {
  role = scheduler::Role::alone;
  is_external = true;
  // What has finished may still fail through the work before it, and a peer cannot be told in time.
  starts = side == Side::send ? Start::when_succeeded : Start::when_finished;
  static_cast<transfer::Half&>(*peer_transfer) = *this;
  peer_transfer->peer = options.peer;
  peer_transfer->awaits_lost_peer = options.timeout.awaits_lost_peer();
  peer_transfer->server = &where.server;
}

std::string PeerOperation::describe() const {
  const std::string& name = peer_transfer->peer;
  if (peer_transfer->access)
    return fmt::format("{} {} of {}",
                       is_message           ? "remote"
                       : side == Side::send ? "put into"
                                            : "get from",
                       quote(peer_transfer->access->remote.exposed->name),
                       name.empty() ? "this runtime" : quote(name));
  if (const auto& batch = peer_transfer->batch)
    return fmt::format("batch of {} {}s {} {}, the first of id {}", batch->ids.size(),
                       transfer::name_of(side), side == Side::send ? "to" : "from", quote(name),
                       batch->ids.front());
  if (is_from_any) return fmt::format("receive_message {} from any peer", id);
  return fmt::format("{}{} {}{}", transfer::name_of(side),
                     peer_transfer->is_message ? "_message" : "", id,
                     name.empty() ? "" : (side == Side::send ? " to " : " from ") + quote(name));
}

std::uint64_t PeerOperation::size() const {
  return view.size() + (side == Side::send ? peer_transfer->message.size() : 0);
}

std::shared_ptr<const void> PeerOperation::conclude(Time now) {
  if (failure) return {};  // Its transfer may not have ended.
  if (const auto& chosen = peer_transfer->choice) {
    choice = *chosen;
    if (chosen->route == Route::ipc && !chosen->relayed) mover = peer_transfer->mover;
  }
  elapsed = now - (peer_transfer->access ? posted : peer_transfer->paired_at);
  return {};
}

void PeerOperation::while_spinning(bool is_last) noexcept {
  if (transfer::Poller* const poller = peer_transfer->poller)
    is_last ? poller->take_back() : poller->stand_in(Clock::now());
}

Report PeerOperation::report() const {
  Report result = TransferOperation::report();
  result.incarnation = peer_transfer->incarnation;
  return result;
}

std::vector<Bytes> PeerOperation::bytes() const {
  const std::string& message = peer_transfer->message;
  const auto aligned = std::make_shared<std::vector<std::max_align_t>>(
      message.size() / sizeof(std::max_align_t) + 1);
  message.copy(reinterpret_cast<char*>(aligned->data()), message.size());
  return {{{aligned, reinterpret_cast<const std::byte*>(aligned->data())}, message.size()}};
}

Message PeerOperation::message() const {
  return {bytes().front(), peer_transfer->sender, peer_transfer->incarnation};
}

std::shared_ptr<const detail::Exposed> PeerOperation::exposed() const {
  return peer_transfer->access->found;
}

}  // namespace peerlane::runtime
