// A plan's calls as the operations that they would become, which checks them.
#pragma once

#include "runtime/call.hpp"
#include "runtime/plan_layout.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {

/// What a runtime has that its plans need.
struct PlanContext {
  Scheduler& scheduler;
  scheduler::OperationStore& store;
  Transfers& transfers;
  transfer::Peers& peers;
  const Devices& devices;
  CapturedGraphs& graphs;
  std::uint64_t view_pieces = 0;
  std::uint64_t max_conflicts = 0;
  std::uint64_t fused_bytes = 0;  ///< That fused transfers have moved. Guarded by the lock.
};

/// Whether the call would follow a stream that is being captured.
bool is_capturing(const PlanContext& context, const detail::Call& call,
                  const detail::RunRequest& request);

struct PlanDrafts {
  /// Throws what a call would throw whenever it is made.
  PlanDrafts(PlanContext& context, std::span<const detail::Call> calls);

  /// By node: a launch, a fill or a half; or a send, which is planned, and its receive.
  std::vector<boost::container::small_vector<Draft<Operation>, 2>> operations;
  std::vector<PlanNode> nodes;
  /// Those with as many sends as receives within the runtime. They are taken to pair with each
  /// other, as they do unless turns are left from before.
  transfer::Matcher::Ids paired_ids;
  /// They can grow with the square of the calls. If set, the nodes lack some of their needs.
  bool has_too_many_conflicts = false;
};

}  // namespace peerlane::runtime
