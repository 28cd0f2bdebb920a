#pragma once

#include "runtime/transfer_operation.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::runtime {

/// Orders the caller's streams after operations, for `enqueue_wait`. Where there is no fence to
/// wait for, it parks the stream until the operation settles. Thread-safe.
class StreamWaits {
 public:
  StreamWaits(Scheduler& scheduler, transfer::Peers& peers, const Devices& devices)
      : scheduler_(scheduler), peers_(peers), devices_(devices) {}

  /// As `Service::enqueue_wait`.
  bool enqueue(Operation& operation, Stream stream, Time deadline,
               const device::Done& before_release);

 private:
  /// False at the deadline.
  bool await_unissued(TransferOperation& half, Time deadline);
  /// False unless the half may now be waited for only by parking.
  bool prepare_to_park(TransferOperation& half);
  void park(TransferOperation& half, Stream stream, const device::Done& before_release);

  Scheduler& scheduler_;
  transfer::Peers& peers_;
  const Devices& devices_;
};

}  // namespace peerlane::runtime
