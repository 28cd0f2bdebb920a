#include "runtime/remote_operation.hpp"

#include "runtime/device_state.hpp"
#include "transfer/peers/exchange.hpp"

namespace peerlane::runtime {

RemoteOperation::RemoteOperation(DeviceState& where, Side which, std::uint64_t number,
                                 backend::Reach memory, Selection bytes,
                                 const TransferOptions& options)
    : TransferOperation(where, which, number, memory, std::move(bytes), options),
      exchange(std::make_shared<transfer::Exchange>()) {
  is_remote = staged = true;
  static_cast<transfer::Half&>(*exchange) = *this;
  exchange->peer = options.peer;
  exchange->awaits_lost_peer = options.timeout.awaits_lost_peer();
  exchange->endpoint = &where.server;
}

std::string RemoteOperation::describe() const {
  const std::string& peer = exchange->peer;
  return fmt::format("{}{} {}{}", transfer::name_of(side), exchange->is_message ? "_message" : "",
                     id,
                     peer.empty() ? "" : (side == Side::send ? " to " : " from ") + quote(peer));
}

std::shared_ptr<const void> RemoteOperation::conclude(Time now) {
  if (failure) return {};  // Its exchange may not have ended.
  if (const auto& passage = exchange->passage) {
    choice = {passage->route, passage->reason};
    if (passage->route == Route::ipc && !passage->relayed) mover = exchange->mover;
  }
  elapsed = now - exchange->paired_at;
  return {};
}

Report RemoteOperation::report() const {
  Report result = TransferOperation::report();
  result.incarnation = exchange->incarnation;
  return result;
}

std::vector<Bytes> RemoteOperation::bytes() const {
  const std::string& message = exchange->message;
  const auto aligned = std::make_shared<std::vector<std::max_align_t>>(
      message.size() / sizeof(std::max_align_t) + 1);
  message.copy(reinterpret_cast<char*>(aligned->data()), message.size());
  return {{{aligned, reinterpret_cast<const std::byte*>(aligned->data())}, message.size()}};
}

}  // namespace peerlane::runtime
