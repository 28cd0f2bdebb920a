#pragma once

#include <peerlane/transfer.hpp>

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "runtime/local_device.hpp"
#include "transfer/half.hpp"
#include "transfer/route_choice.hpp"

namespace peerlane::runtime {

/// A send or a receive. Of a pair, the send carries the copy. Its device pushes, unless only the
/// receiver's reaches both ends.
struct TransferOperation : Operation, transfer::Half {
  TransferOperation(DeviceState& where, Side which, std::uint64_t number, backend::Reach memory,
                    Selection bytes, const TransferOptions& options, const Tenant* client);
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::uint64_t size() const override { return view.size(); }
  void issue(backend::Stream& stream) override;
  bool issue_with(backend::Stream& stream, kernels::Signal signal) override;
  void list_copies(device::Copies& copies) const override;
  [[nodiscard]] kernels::Copy only_copy() const override;
  void drive(const device::Done& done) override;
  std::shared_ptr<const void> conclude(Time now) override;
  [[nodiscard]] Report report() const override;

  /// Called on the send, once the coordinator has chosen the route. Returns why it cannot be done.
  Failure plan(TransferOperation& receive, transfer::RouteChoice route);
  /// Notes what packs or unpacks the view of `half`, one of the two. Returns why that cannot be
  /// done.
  Failure plan_packing(const TransferOperation& half);
  Failure note(const device::Copier& copier, const device::Plan& step);
  /// Of a send that is planned: the half whose device copies.
  [[nodiscard]] const TransferOperation& copying() const { return choice.pulls ? *target : *this; }
  /// As that device sees them.
  [[nodiscard]] backend::Ends ends() const;

  /// Called on the send of a pair that has not started, if either half `feeds_waiter`. A
  /// lane might lie behind that stream, so the copy goes by a step.
  void take_steps();
  /// For one that has settled or failed: lets the parked streams go on, once nothing is copied.
  void release_streams();

  /// Null unless it is a send, a receive or a message.
  static TransferOperation* of(Operation& operation) noexcept {
    const bool is_half = operation.role != scheduler::Role::alone || operation.is_external;
    return is_half && !operation.is_fused ? static_cast<TransferOperation*>(&operation) : nullptr;
  }

  bool of_copy = false;
  bool is_from_any = false;   ///< A `receive_message` from `any_peer`.
  bool feeds_waiter = false;  ///< A stream is parked on it, or on something behind it.
  /// Until its server issues it by itself, that of a copy that may share a kernel is `kernel`.
  Mover mover = Mover::copy;
  device::Plan alone;
  transfer::RouteChoice choice;
  const char* without_kernels = nullptr;  ///< Why there is none, if one would have been faster.
  /// The receive, which lives until the copy has finished.
  const TransferOperation* target = nullptr;
  Time paired;
  std::chrono::nanoseconds elapsed{};

  struct ParkedStream {
    std::unique_ptr<device::Steps::Waiter> waiter;
    device::Done before_release;
  };
  using Parked = std::vector<ParkedStream>;
  std::unique_ptr<Parked> parked;  ///< Guarded by the scheduler's lock.
};

}  // namespace peerlane::runtime
