#pragma once

#include <map>
#include <set>

#include "runtime/transfer_operation.hpp"
#include "transfer/peer/peer.hpp"

namespace peerlane::runtime {

/// A half of a get or a put within one runtime. The exposure's half touches nothing in the graph,
/// and so is not ordered with the owner's work.
struct LocalAccess final : TransferOperation {
  /// The sends of those that have not settled, by exposure. Guarded by the scheduler's lock.
  using Open = std::map<std::uint64_t, std::set<LocalAccess*>>;

  using TransferOperation::TransferOperation;
  [[nodiscard]] std::string describe() const override;
  std::shared_ptr<const void> conclude(Time now) override;

  /// What the two halves share. Only the first two outlast the access.
  struct Shared {
    std::string name;  ///< Of the exposure.
    bool puts = false;
    transfer::ExposurePtr exposure{};
    transfer::PeerTransferPtr notification{};  ///< May be null.
    transfer::PeerPtr owner{};                 ///< What carries that.
    Open* open = nullptr;
  };
  std::shared_ptr<Shared> shared;
};

}  // namespace peerlane::runtime
