#pragma once

#include <boost/container/small_vector.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device_server.hpp"
#include "transfer/half.hpp"
#include "transfer/peer/route_choice.hpp"

namespace peerlane::transfer {

class Session;
struct Import;

/// Where a ready send's bytes lie, as its receiver is told. The wire has these numbers.
struct Source {
  enum class Kind : std::uint8_t { hidden, segment, layout };

  Kind kind = Kind::hidden;
  std::uint8_t device = 0;
  std::uint64_t id = 0;      ///< Of the segment or the layout.
  std::uint64_t offset = 0;  ///< Within it.
};

/// A receive's way to its source, on `ipc`. It keeps what it has needed so far.
struct Pull {
  std::shared_ptr<Import> device;
  std::shared_ptr<Import> layout;
  boost::container::small_vector<std::shared_ptr<Import>, 1> segments;
  std::shared_ptr<Import> relay;
  std::optional<RouteReason> relayed;
  std::size_t awaited = 0;  ///< Of the above, those that have not come.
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
  /// Of a send: those that hold its view, by address. Empty unless they hold all of it.
  boost::container::small_vector<backend::SegmentName, 1> segments;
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
  Pull pull;

  std::uint64_t chunks = 0;   ///< That have been started; or of a receive, landed.
  std::vector<bool> arrived;  ///< For each chunk of a receive.
  unsigned copies_under_way = 0;
};

using PeerTransferPtr = std::shared_ptr<PeerTransfer>;

}  // namespace peerlane::transfer
