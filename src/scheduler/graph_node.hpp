#pragma once

#include <boost/container/small_vector.hpp>
#include <boost/intrusive/list.hpp>
#include <cstdint>
#include <map>
#include <memory>

#include "scheduler/access_table.hpp"
#include "scheduler/lanes.hpp"
#include "scheduler/mark.hpp"

namespace peerlane::scheduler {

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

/// Whether an operation starts only together with a partner. The lead carries the work of both.
enum class Role : std::uint8_t { alone, lead, follower };

/// How an operation starts.
enum class Start : std::uint8_t {
  in_lane,        ///< As a command of its device's server, behind fences.
  when_finished,  ///< From the host, once all before it have finished. It has no lane and no fence.
  when_succeeded,  ///< The same, once they can no longer fail.
};

/// An operation's place in the graph. Its creator fills in the first group of members; from
/// admission on, the scheduler's lock guards them all.
struct GraphNode {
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

  /// Whether its failure marks the bytes of that access.
  [[nodiscard]] bool marks(const Access& access) const noexcept {
    return access.writes && !only_waits;
  }

  Role role = Role::alone;
  Start starts = Start::in_lane;
  bool is_gate = false;  ///< Stands for what a caller's stream held. It has no future.
  /// Its listener starts and finishes it, and it may wait for something outside the runtime.
  bool is_external = false;
  /// It waits as if it made its accesses, but makes none: nothing follows it, and it marks nothing.
  bool only_waits = false;
  /// It does the work of several calls. If it has a role, it is still no half of a transfer.
  bool is_fused = false;
  // These two are for `are_sure_to_run` to set.
  bool needs_no_partner = false;
  bool has_sure_inputs = false;
  boost::container::small_vector<Access, 2> accesses;

  Stage stage_reached = Stage::held;
  bool retired = false;
  bool severed = false;  ///< Its stream was lost, so its end does not prove that its waits passed.
  std::uint8_t lane_gap = 255;   ///< As `Placement::gap`.
  std::uint32_t blockers = 0;    ///< Edges with a stage awaited.
  std::uint32_t live_edges = 0;  ///< Edges from operations that have not retired.
  std::uint64_t sequence = 0;    ///< Its place in call order.
  std::uint64_t rank = 0;        ///< Among held operations, never below that of one it waits for.
  Operation* partner = nullptr;
  boost::container::small_vector<Edge, 1> edges;
  std::unique_ptr<std::map<std::uint64_t, Edge>>
      inherited_edges;  ///< From tombstones, by sequence.
  boost::intrusive::list<Edge, boost::intrusive::constant_time_size<false>> followers;
  Lane* lane = nullptr;
  std::uint64_t place_in_lane = 0;
  backend::FencePtr fence;
  Failure own_mark;  ///< What its failure has left on wrapped memory.
};

}  // namespace peerlane::scheduler
