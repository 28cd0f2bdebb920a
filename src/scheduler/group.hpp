#pragma once

#include <vector>

#include "scheduler/operation_store.hpp"

namespace peerlane::scheduler {

/// One future for several operations, its *members*. It settles once all of them have, with the
/// first of their failures. It is no node of the graph, and `sync` knows only the members.
struct Group final : Operation {
  struct Member {
    std::uint64_t sequence = 0;
    /// Null once it has succeeded. Once it has failed, this is a reference; or null for a tenant's,
    /// which hears of each failure itself.
    Operation* operation = nullptr;
  };

  /// `any` is some device.
  Group(DeviceState& any, OperationStore& from) : Operation(any, Work::compute), store(from) {
    is_group = is_message = true;
  }
  ~Group() override;

  [[nodiscard]] std::string describe() const override { return "run of a plan"; }
  /// Whoever knows of its failure knows of its members'.
  void end_own_mark() const noexcept override;

  // Guarded by the scheduler's lock.
  /// Takes note of a member that has settled.
  void take_outcome(Operation& member);
  /// No more will join. From now on its memory follows the number of members that it keeps.
  void seal() noexcept;
  /// Once none is `unsettled`. One that has only inherited its failure is not the cause.
  [[nodiscard]] Failure first_failure() const { return first_failure_; }

  OperationStore& store;
  std::vector<Member> members;  ///< In call order.
  std::size_t unsettled = 1;    ///< With one for those that are yet to join.
  bool has_had_members = false;

 private:
  void compact() noexcept;

  Failure first_failure_;
  std::uint64_t first_failed_ = 0;  ///< The sequence of that member.
  std::size_t gone_ = 0;            ///< Members that are null.
  bool is_sealed_ = false;
};

}  // namespace peerlane::scheduler
