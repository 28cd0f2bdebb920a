#pragma once

#include "runtime/plan_drafts.hpp"
#include "transfer/peer/negotiation.hpp"

namespace peerlane::runtime {

/// A plan's batches: halves with one peer, or accesses to one exposure, that a run can post as one
/// transfer of all their bytes. Thread-safe once it is sealed.
class PlanBatches {
 public:
  /// What one run does with them.
  class Run {
   public:
    Run(const PlanBatches& batches, const detail::RunRequest& request, Tenant* tenant);
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    /// If the run has thrown, this fails the batches that its peers count on, and it has not
    /// posted.
    ~Run();

    /// If not, that batch's calls must be made.
    [[nodiscard]] bool has(std::size_t batch) const noexcept {
      return !negotiations_.empty() &&
             negotiations_[batch].state == transfer::Agreement::State::agreed;
    }
    [[nodiscard]] bool has_posted(std::size_t batch) const noexcept { return batch < next_; }
    /// For each that it `has`, in rising order. Returns a reference for a future.
    detail::Completion* post(std::size_t batch, detail::Service& service);

   private:
    Operation* post_half(std::size_t batch, const Failure& refusal);

    const PlanBatches& batches_;
    const detail::RunRequest& request_;
    Tenant* const tenant_;
    /// By batch. Those of accesses need no peer's word, and are agreed from the start.
    std::vector<transfer::Negotiation> negotiations_;
    std::size_t next_ = 0;
  };

  explicit PlanBatches(PlanContext& context) : context_(context) {}

  /// `members` are of one kin. Returns the batch's number, if they make one.
  std::optional<std::size_t> add(std::span<const detail::Call> calls,
                                 std::span<const std::size_t> members);
  void seal(const PlanDrafts& drafts);

 private:
  struct Entry {
    detail::Call whole;  ///< For all of its members.
    std::size_t members = 0;
    std::shared_ptr<const transfer::Batch> halves;  ///< Null for accesses.
  };

  /// Whether none of the plan's calls would wait for a partner outside the run, or fail by marked
  /// bytes. Else some of a batch's members might, and hold back the others.
  [[nodiscard]] bool is_clear(const detail::RunRequest& request) const;

  PlanContext& context_;
  std::vector<Entry> entries_;
  /// For each device, all the plan's bytes. They never enter the graph.
  std::vector<Draft<Operation>> outlines_;
};

}  // namespace peerlane::runtime
