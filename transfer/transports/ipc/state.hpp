#pragma once

#include <boost/container/small_vector.hpp>
#include <optional>

#include "transfer/peer/peer_transfer.hpp"
#include "transfer/transports/ipc/board.hpp"

namespace peerlane::transfer {

struct Binding;
struct Import;
class IpcTransport;

using ImportPtr = std::shared_ptr<Import>;

/// Counts a get among the readers of an exposure, for as long as it lives.
class Reading {
 public:
  Reading(std::shared_ptr<const OwnBoard> board, std::uint32_t claim)
      : board_(std::move(board)), count_(board_->mapped.words().readers[claim]) {
    ++count_;
  }
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading() { --count_; }

 private:
  const std::shared_ptr<const OwnBoard> board_;
  std::atomic<std::uint32_t>& count_;
};

/// What `ipc` keeps with a half.
struct IpcState final : TransportState {
  /// Of a half that `ipc` has prepared or seen paired, and that is not over.
  static IpcState& of(const PeerTransfer& half) {
    return static_cast<IpcState&>(*half.transport_state);
  }

  void stop(const PeerTransferPtr& half) override;

  /// Null until it is paired, since it may have been prepared for a connection that has ended.
  std::shared_ptr<IpcTransport> transport;

  /// Why the two devices do not reach each other's memory, as far as this side knows.
  std::optional<RouteReason> detour;

  // Of the early side.
  std::vector<std::shared_ptr<const void>> opened;  ///< Ahead of the peer's asks.
  std::vector<std::shared_ptr<const void>> uses;    ///< Of what the peer has mapped already.
  std::optional<std::uint32_t> claim;               ///< That the sender has been granted.

  // Of the late side: its way to the partner's place.
  ImportPtr device;
  ImportPtr layout;
  boost::container::small_vector<ImportPtr, 1> segments;
  ImportPtr relay;
  std::size_t awaited = 0;  ///< Of the above, those that have not come.
  std::optional<Selection> partner;
  std::shared_ptr<device::StepTable> partners_table;
  bool awaits_table = false;  ///< Its call is to make that.
  std::optional<RouteReason> relayed;
  std::optional<RouteReason> obstacle;  ///< Why there is no way.
  bool is_due = false;                  ///< Both halves are ready.
  bool has_begun = false;

  /// Its partner's place is an exposure, which it maps.
  bool is_access = false;
  std::optional<Reading> reading;

  std::shared_ptr<Binding> binding;  ///< Of a captured half.
};

}  // namespace peerlane::transfer
