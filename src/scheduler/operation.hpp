#pragma once

#include <string>

#include "base/completion.hpp"
#include "device/command.hpp"
#include "scheduler/graph_node.hpp"

namespace peerlane::scheduler {

struct DeviceState;
struct Group;
class Tenant;

/// What a call becomes: a future's outcome, a device's command and a node of the graph, in one
/// allocation. A waiting caller spins on its first cache line, which so holds nothing that changes
/// as it runs.
struct Operation : detail::Completion, device::Command, GraphNode {
  Operation(DeviceState& where, std::uint32_t sort, Time now = coarse_now())
      : Command(sort), device(where), created(now) {}

  /// For people: `send 7`, `launch of scale`.
  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] std::string full_name() const final;
  /// As `Pending::bytes`.
  [[nodiscard]] virtual std::uint64_t size() const { return 0; }
  [[nodiscard]] bool is_awaited() const noexcept final {
    return fence_wanted.load(std::memory_order_relaxed) || references() > 1;
  }

  /// In place of `issue`, unless it starts in a lane: begins the work, and later calls `done`.
  virtual void drive(const device::Done& /*done*/) {}
  /// Just before it settles. Returns what is too slow to free under the lock.
  virtual std::shared_ptr<const void> conclude(Time /*now*/) { return {}; }

  void touch(Region& region, Extent extent, bool reads, bool writes) {
    if (extent.empty()) return;
    Access& access = accesses.emplace_back();
    access.extent = extent;
    access.operation = this;
    access.region = &region;
    access.reads = reads;
    access.writes = writes;
  }

  /// The application knows that it has failed, and so may have written its wrapped memory again.
  virtual void end_own_mark() const noexcept { end_mark(own_mark); }

  /// It failed before it started. It stays only to lead later work to what it was waiting for.
  [[nodiscard]] bool is_tombstone() const noexcept {
    return stage_reached == Stage::held && failure;
  }

  DeviceState& device;
  const Time created;
  std::uint64_t taken_bytes = 0;  ///< Of a write: what it holds against the limits.
  Operation* face = this;         ///< Whose future the caller holds: for a `copy`, the receive's.

  // Guarded by the scheduler's lock.
  Tenant* tenant = nullptr;
  std::uint64_t tag = 0;   ///< The tenant's.
  Group* group = nullptr;  ///< Until it has settled.
  boost::intrusive::list_member_hook<> journal_hook;
  std::uint32_t journal_entries = 0;
  std::uint32_t trace_row = 0;  ///< The journal's observer's.
  bool runs_for_tenant = false;
  bool watched = false;       ///< Somebody waits in `wait_on`.
  bool is_parked_on = false;  ///< A caller's stream waits until it has settled.

  bool is_group = false;
  bool is_message = false;    ///< It belongs to no device, whatever `device` says.
  bool is_streaming = false;  ///< It lasts as long as somebody outside the runtime takes.

 private:
  void before_wait() noexcept final;
  void before_throw() noexcept final { end_own_mark(); }
};

struct GateOperation final : Operation {
  GateOperation(DeviceState& where, backend::FencePtr callers);
  [[nodiscard]] std::string describe() const override { return "the caller's stream"; }
};

}  // namespace peerlane::scheduler
