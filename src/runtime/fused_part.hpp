#pragma once

#include "device/sequence.hpp"
#include "runtime/plan_drafts.hpp"

namespace peerlane::runtime {

/// Operations of a plan that run as one: a single command, which touches all of their bytes. With
/// two devices it is a pair, whose first half carries the work. Thread-safe.
class FusedPart {
 public:
  /// Takes the launches out of `drafts`.
  FusedPart(PlanContext& context, PlanDrafts& drafts, const PlanPart& part);
  FusedPart(const FusedPart&) = delete;
  FusedPart& operator=(const FusedPart&) = delete;
  /// Its runs go on, and hold what they need.
  ~FusedPart();

  /// Returns a reference for a future. Or null, with nothing done, where it might not be the same
  /// as its calls: if it would be refused, or unless it `are_sure_to_run`, with `own`.
  Operation* submit(const detail::RunRequest& request, const scheduler::Group* own, Tenant* tenant);

 private:
  struct Contents;
  struct Run;

  Draft<Run> draft(std::size_t seat);

  PlanContext& context_;
  const Seats seats_;
  Contents* contents_ = nullptr;
  /// They own the contents, and stand for all of its memory, so that a run counts few uses: one for
  /// pools, and one for the application's.
  std::array<Region*, 2> holders_{};
};

}  // namespace peerlane::runtime
