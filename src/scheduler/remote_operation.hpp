#pragma once

#include "scheduler/operations.hpp"

namespace peerlane::transfer {
struct PeerTransfer;
}

namespace peerlane::scheduler {

/// A half whose partner is a peer's, or a message. To the graph it is an operation by itself, which
/// starts once the work before it has finished, and finishes when its transfer ends.
struct RemoteOperation final : TransferOperation {
  RemoteOperation(DeviceState& where, Side which, std::uint64_t number, backend::Reach memory,
                  Selection bytes, const TransferOptions& options);
  [[nodiscard]] std::string describe() const override;
  std::shared_ptr<const void> conclude(Time now) override;
  transfer::Half* half() noexcept override { return nullptr; }
  [[nodiscard]] std::uint64_t size() const override { return view.size() + message_bytes; }
  [[nodiscard]] Report report() const override;
  [[nodiscard]] std::vector<Bytes> bytes() const override;

  const std::shared_ptr<transfer::PeerTransfer> peer_transfer;
  std::uint64_t trace_range = 0;
  std::uint64_t message_bytes = 0;  ///< Of a `send_message`.
};

inline RemoteOperation* Operation::remote() noexcept {
  return is_remote ? static_cast<RemoteOperation*>(this) : nullptr;
}

}  // namespace peerlane::scheduler
