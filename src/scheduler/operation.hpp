#pragma once

#include <atomic>
#include <boost/container/small_vector.hpp>
#include <boost/container/static_vector.hpp>
#include <boost/intrusive/list.hpp>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "backend/backend.hpp"
#include "base/clock.hpp"
#include "base/completion.hpp"
#include "base/prefetch.hpp"
#include "device/endpoint.hpp"
#include "kernels/copy_kernels.hpp"
#include "scheduler/access_table.hpp"
#include "scheduler/lanes.hpp"
#include "scheduler/mark.hpp"
#include "transfer/half.hpp"

namespace peerlane::scheduler {

struct DeviceState;
struct RemoteOperation;
class Tenant;

using Copies = boost::container::static_vector<kernels::Copy, kernels::CopyKernels::max_copies>;

/// How far an operation has come. It may skip stages, and never goes back.
enum class Stage : std::uint8_t {
  held,      ///< On the host, behind a partner or earlier work.
  queued,    ///< Handed to its server; what follows it on its lane is ordered after it.
  fenced,    ///< In its stream, with a fence behind it that any stream can wait for.
  finished,  ///< The device is done with it.
  retired,   ///< Only ever awaited: all before it have finished too.
};

/// "`later` comes after `earlier`". It lives in `later`, and is linked into `earlier`.
struct Edge : boost::intrusive::list_base_hook<> {
  Operation* earlier = nullptr;  ///< Null once that has retired.
  Operation* later = nullptr;
  bool reads_result = false;
  Stage awaited = Stage::held;  ///< What `later` is blocked on; `held` if nothing.
};

/// A node of the runtime's graph. Its creator fills in the first group of members; from admission
/// on, the scheduler's lock guards all but the atomics and what the server is given.
struct Operation : detail::Completion {
  Operation(DeviceState& where, std::uint32_t sort, Time now = coarse_now())
      : device(where), work(sort), created(now) {}

  /// For people: `send 7`, `launch of scale`.
  [[nodiscard]] virtual std::string describe() const = 0;
  /// As `Pending::bytes`.
  [[nodiscard]] virtual std::uint64_t size() const { return 0; }
  /// In its server's turn: puts the work into `stream`.
  virtual void issue(backend::Stream& /*stream*/) {}
  /// In place of `issue`, for one that is alone: if it can do its work in a way that gives `signal`
  /// at the end, it does, and returns true.
  virtual bool issue_with(backend::Stream& /*stream*/, kernels::Signal /*signal*/) { return false; }
  /// In place of `issue`, if it has `shared_runs`: appends them.
  virtual void list_copies(Copies& /*copies*/) const {}
  /// The same for just one.
  [[nodiscard]] virtual kernels::Copy only_copy() const { return {}; }
  /// What `issue` would launch, if that is all that it does; else no function.
  [[nodiscard]] virtual backend::Launch launch() const { return {}; }
  /// In place of `issue`, if `staged`: starts the move, and later calls `done`.
  virtual void stage(const device::Endpoint::Done& /*done*/) {}
  /// In its server's turn, if `inspected`, once the device is done with it: throws if it has
  /// failed.
  virtual void inspect() {}

  /// Just before it settles. Returns what is too slow to free under the lock.
  virtual std::shared_ptr<const void> conclude(Time /*now*/) { return {}; }
  /// If it is a send or a receive whose partner is in this runtime.
  virtual transfer::Half* half() noexcept { return nullptr; }
  /// If it is one with a peer, or a message.
  RemoteOperation* remote() noexcept;

  void touch(Region& region, Extent extent, bool reads, bool writes) {
    if (extent.empty()) return;
    Access& access = accesses.emplace_back();
    access.extent = extent;
    access.operation = this;
    access.region = &region;
    access.reads = reads;
    access.writes = writes;
  }

  /// Visits the edges from operations that have not retired.
  template <class Visit>
  void for_each_edge(Visit visit) {
    for (Edge& edge : edges) {
      if (edge.earlier != nullptr) visit(edge);
    }
    if (!inherited_edges) return;
    for (auto& [key, edge] : *inherited_edges) {
      if (edge.earlier != nullptr) visit(edge);
    }
  }

  /// The application knows that it has failed, and so may have written its wrapped memory again.
  void end_own_mark() const noexcept { end_mark(own_mark); }

  /// It failed before it started. It stays only to lead later work to what it was waiting for.
  [[nodiscard]] bool is_tombstone() const noexcept {
    return stage_reached == Stage::held && failure;
  }

  DeviceState& device;
  std::uint32_t work;
  bool staged = false;  ///< Driven from the host; it has no lane and no fence.
  /// Issued only once all before it have finished: it needs their results on the host, or is of so
  /// many driver calls that, behind a wait, they could fill the stream.
  bool waits_on_host = false;
  bool inspected = false;
  bool overlaps =
      false;  ///< It may begin before the launch ahead of it ends, if no fence parts them.
  bool is_remote = false;
  bool is_message = false;       ///< It belongs to no device, whatever `device` says.
  bool is_streaming = false;     ///< It lasts as long as somebody outside the runtime takes.
  bool is_gate = false;          ///< Stands for what a caller's stream held. It has no future.
  std::uint8_t shared_runs = 0;  ///< As `device::Plan` has it.
  std::uint64_t taken_bytes = 0;
  Operation* face = this;  ///< Whose future the caller holds: for a `copy`, the receive's.
  // Set as it enters.
  Tenant* tenant = nullptr;
  std::uint64_t tag = 0;
  // Set only by failures.
  Failure own_mark;  ///< What its failure has left on wrapped memory.
  std::unique_ptr<std::map<std::uint64_t, Edge>>
      inherited_edges;  ///< From tombstones, by sequence.

  // A waiting caller spins on the cache lines above, so they hold nothing that changes as it runs.
  alignas(cache_line) Time created;
  boost::container::small_vector<Access, 2> accesses;

  // The graph's.
  Stage stage_reached = Stage::held;
  bool watched = false;  ///< Somebody waits in `wait_on`.
  bool retired = false;
  bool severed = false;  ///< Its stream was lost, so its end does not prove that its waits passed.
  std::uint32_t blockers = 0;    ///< Edges with a stage awaited.
  std::uint32_t live_edges = 0;  ///< Edges from operations that have not retired.
  std::uint64_t sequence = 0;    ///< Its place in call order.
  std::uint64_t rank = 0;        ///< Among held operations, never below that of one it waits for.
  Operation* partner = nullptr;
  boost::container::small_vector<Edge, 1> edges;
  boost::intrusive::list<Edge, boost::intrusive::constant_time_size<false>> followers;
  backend::FencePtr fence;

  // The journal's.
  boost::intrusive::list_member_hook<> journal_hook;
  std::uint32_t journal_entries = 0;
  bool runs_for_tenant = false;

  // What the server is given.
  Lane* lane = nullptr;
  Fences waits;
  std::uint64_t place_in_lane = 0;
  /// How far ahead on its lane the nearest operation lies that it depends on, or the most.
  std::uint8_t lane_gap = 255;
  std::atomic<bool> is_failed{false};
  std::atomic<bool> fence_wanted{false};  ///< Right behind it, not at the end of its batch.

 private:
  void before_wait() noexcept final;
  void before_throw() noexcept final { end_own_mark(); }
};

/// With its device: `send 7 on device 0 (cuda:0)`.
std::string full_name(const Operation& operation);

}  // namespace peerlane::scheduler
