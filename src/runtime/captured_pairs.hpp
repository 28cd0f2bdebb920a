#pragma once

#include "runtime/captured_graph.hpp"
#include "transfer/coordinator.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::runtime {

/// A captured half whose partner is this runtime's. It stands in the coordinator's lines, where an
/// eager half may meet it. Guarded by the scheduler's lock.
struct LocalCapturedHalf : transfer::Half {
  /// Ends it, and returns what its `eager` partner fails with.
  [[nodiscard]] Failure refuse(const transfer::Half& eager) const;

  std::shared_ptr<device::CapturedHalf> captured;
  std::shared_ptr<kernels::Gate> gate;
  std::shared_ptr<device::CapturedHalf> partner;
};

/// Gives captured halves their turns, one for all their replays, and has them bound. Thread-safe.
class CapturedPairs {
 public:
  CapturedPairs(Scheduler& scheduler, transfer::Coordinator& coordinator, transfer::Peers& peers,
                const Devices& devices)
      : scheduler_(scheduler), coordinator_(coordinator), peers_(peers), devices_(devices) {}

  /// Sets the half's `stop`, and its gate. Returns its partner, if that is this runtime's and has
  /// come first. It throws only if the half takes no turn.
  const device::CapturedHalf* post(GraphHalf& half, const transfer::Half& facts);

 private:
  const device::CapturedHalf* post_local(GraphHalf& half, const transfer::Half& facts);
  void bind(const LocalCapturedHalf& send, const LocalCapturedHalf& receive);
  void post_to_peer(GraphHalf& half, const transfer::Half& facts);

  Scheduler& scheduler_;
  transfer::Coordinator& coordinator_;
  transfer::Peers& peers_;
  const Devices& devices_;
};

}  // namespace peerlane::runtime
