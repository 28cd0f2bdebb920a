#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device_server.hpp"
#include "transfer/half.hpp"
#include "transfer/route_choice.hpp"

namespace peerlane::transfer {

class Session;

/// Where a ready send's bytes lie, as its receiver is told. The wire has these numbers.
struct Source {
  enum class Kind : std::uint8_t { hidden, segment, layout };

  Kind kind = Kind::hidden;
  std::uint8_t device = 0;
  std::uint64_t id = 0;      ///< Of the segment or the layout.
  std::uint64_t offset = 0;  ///< Within it.
};

/// What a transport keeps with a transfer, for as long as anything touches it.
struct TransportState {
  TransportState() = default;
  TransportState(const TransportState&) = delete;
  TransportState& operator=(const TransportState&) = delete;
  virtual ~TransportState() = default;
};

/// This runtime's half of a transfer or a message with a peer. Its creator fills in the first group
/// of members, and a peer's lock guards the rest until it has ended.
struct PeerTransfer : Half, std::enable_shared_from_this<PeerTransfer> {
  /// Of a copy between its view and memory of its device.
  [[nodiscard]] backend::Ends ends() const {
    const backend::Context* const device = &server->context();
    const backend::Context* const own = reach == backend::Reach::host ? nullptr : device;
    return side == Side::send ? backend::Ends{device, own} : backend::Ends{own, device};
  }

  std::string peer;
  bool is_message = false;
  /// Of a send past the queue limit, which only the other side can tell whether to admit.
  bool only_if_awaited = false;
  bool awaits_lost_peer = false;  ///< As its `Timeout` says.
  std::string message;
  device::DeviceServer* server = nullptr;
  /// Of a send: the ranges that hold its view, by address. Empty unless a peer can map them all.
  memory::Registrations segments;
  void* owner = nullptr;  ///< For `PeerContext::on_ended`.

  Session* session = nullptr;        ///< Null once it is over.
  std::atomic<bool> is_over{false};  ///< The same, for any thread.
  std::uint64_t serial = 0;
  bool is_ready = false;  ///< All the work before it has finished.
  bool is_paired = false;
  bool is_cleared = false;  ///< The same of its partner.
  bool is_pulled = false;   ///< Its bytes are in place, if the source was held.
  std::optional<RouteChoice> choice;
  Mover mover = Mover::copy;  ///< Of a receive that pulls from the source itself.
  Failure outcome;
  /// Set once its owner is closing: what it fails with, unless it ends in time.
  Failure closing;
  Time paired_at;
  std::uint64_t incarnation = 0;  ///< The peer's, once paired.

  Source source;
  std::unique_ptr<TransportState> transport_state;

  std::uint64_t chunks = 0;   ///< That have been started; or of a receive, landed.
  std::vector<bool> arrived;  ///< For each chunk of a receive.
  unsigned copies_under_way = 0;
};

using PeerTransferPtr = std::shared_ptr<PeerTransfer>;

}  // namespace peerlane::transfer
