#pragma once

#include "runtime/local_access.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {

/// Turns `expose`, `withdraw`, `remote`, `get` and `put` into operations. Thread-safe.
class OneSidedCalls {
 public:
  /// `devices` are filled before the first call. `exports` says that peers can map its memory.
  OneSidedCalls(Scheduler& scheduler, scheduler::OperationStore& store, transfer::Peers& peers,
                Transfers& transfers, const Devices& devices, const Limits& limits, bool exports);

  // As `Service` has them.
  std::uint64_t expose(std::string_view name, detail::View view, const ExposeOptions& options,
                       Tenant* tenant);
  Operation* withdraw(std::uint64_t id, Tenant* tenant);
  Operation* look_up(std::string_view peer, std::string_view name, Timeout timeout, Tenant* tenant);
  Operation* access(Side side, detail::View own, detail::RemoteView remote,
                    const AccessOptions& options, Tenant* tenant);

  /// Once all operations have settled: withdraws all, and waits until nothing touches them.
  void close();

 private:
  /// Holds the view's memory until nothing holds the result.
  transfer::ExposurePtr with_memory(transfer::Exposure made, detail::View view);
  /// Stops the accesses that are under way, and all later ones.
  void revoke(std::uint64_t id);
  Operation* access_here(Side side, detail::View own, const detail::RemoteView& remote,
                         const TransferOptions& options, transfer::PeerTransferPtr notification,
                         Tenant* tenant);

  Scheduler& scheduler_;
  scheduler::OperationStore& store_;
  transfer::Peers& peers_;
  transfer::Exposures& exposures_ = peers_.exposures();
  Transfers& transfers_;
  const Devices& devices_;
  const std::uint64_t view_pieces_;
  const bool exports_;

  // Guarded by the scheduler's lock.
  std::map<std::uint64_t, Operation*> openings_;  ///< By exposure: those that have not settled.
  LocalAccess::Open local_accesses_;
};

}  // namespace peerlane::runtime
