#pragma once

#include "runtime/transfer_operation.hpp"
#include "scheduler/operation_store.hpp"

namespace peerlane::transfer {
class Peer;
struct PeerTransfer;
}  // namespace peerlane::transfer

namespace peerlane::runtime {

/// A half whose partner is a peer's, an access to a peer, or a message. To the graph it is an
/// operation by itself, which starts once the work before it has finished, and finishes when its
/// transfer ends.
struct PeerOperation final : TransferOperation {
  PeerOperation(scheduler::OperationStore& store, DeviceState& where, Side which,
                std::uint64_t number, backend::Reach memory, Selection bytes,
                const TransferOptions& options, const Tenant* client);
  [[nodiscard]] std::string describe() const override;
  std::shared_ptr<const void> conclude(Time now) override;
  [[nodiscard]] std::uint64_t size() const override;
  [[nodiscard]] Report report() const override;
  [[nodiscard]] std::vector<Bytes> bytes() const override;
  [[nodiscard]] Message message() const override;
  [[nodiscard]] std::shared_ptr<const detail::Exposed> exposed() const override;

  /// Takes the end of its own step, which spares two hops between cores.
  void while_spinning(bool is_last) noexcept override;

  static PeerOperation* of(Operation& operation) noexcept {
    return operation.is_external ? static_cast<PeerOperation*>(&operation) : nullptr;
  }

  const std::shared_ptr<transfer::PeerTransfer> peer_transfer;
  /// While that has its transfer. Guarded by the scheduler's lock.
  std::shared_ptr<transfer::Peer> peer;
  std::uint64_t trace_range = 0;
};

}  // namespace peerlane::runtime
