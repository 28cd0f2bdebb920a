#include "runtime/local_plan.hpp"

#include <algorithm>

#include "runtime/captured_graphs.hpp"
#include "runtime/fused_part.hpp"
#include "runtime/plan_batches.hpp"

namespace peerlane::runtime {
namespace {

using detail::Call;
using detail::RunRequest;
using scheduler::Group;

using Members = std::vector<std::unique_ptr<Operation, std::function<void(Operation*)>>>;

Members members_of(PlanContext& context, Group& group) {
  Members members;
  const Scheduler::Section section(context.scheduler);
  members.reserve(group.members.size());
  for (const Group::Member& member : group.members) {
    if (member.operation == nullptr) continue;
    member.operation->retain();
    members.emplace_back(member.operation,
                         [&store = context.store](Operation* each) { store.release(each); });
  }
  return members;
}

/// A group while its members are being posted.
class OpenGroup {
 public:
  OpenGroup(PlanContext& context, std::size_t max_members, Tenant* tenant)
      : context_(context), tenant_(tenant), group_(open(context, max_members, tenant)) {
    if (tenant != nullptr) tag_ = std::exchange(tenant->tag, tenant->member_tag);
  }
  OpenGroup(const OpenGroup&) = delete;
  OpenGroup& operator=(const OpenGroup&) = delete;
  ~OpenGroup() {
    if (tenant_ != nullptr) tenant_->tag = tag_;
    Scheduler::Section section(context_.scheduler);
    group_.seal();
    section.close(group_);
  }

  [[nodiscard]] Group& group() const noexcept { return group_; }

  /// Takes the reference.
  void add(detail::Completion* member) const {
    Scheduler::Section section(context_.scheduler);
    auto& operation = static_cast<Operation&>(*member);
    Scheduler::Section::join(group_, operation);
    section.release(operation);
  }

  /// For one that gets no future: stops its halves, whose failures are then nobody's news.
  void give_up() const {
    for_each_half(context_, group_, [&](TransferOperation& half) {
      if (context_.transfers.cancel(half)) half.mark_seen();
    });
    Scheduler::Section section(context_.scheduler);
    if (tenant_ != nullptr) group_.tag = tenant_->member_tag;
    section.release(group_);
  }

 private:
  static Group& open(PlanContext& context, std::size_t max_members, Tenant* tenant) {
    auto draft = context.store.make<Group>(*context.devices.front(), context.store);
    draft->members.reserve(max_members);
    Group& group = publish(draft);
    Scheduler::Section(context.scheduler).open(group, tenant);
    return group;
  }

  PlanContext& context_;
  Tenant* const tenant_;
  Group& group_;
  std::uint64_t tag_ = 0;
};

/// A run posts the parts that were planned. Whatever stands in the way of one, its calls are made
/// instead, and they deal with that as they always do.
class LocalPlan final : public detail::Planned {
 public:
  LocalPlan(std::shared_ptr<detail::Service> owner, PlanContext& context,
            std::vector<Call> recorded)
      : Planned(std::move(owner), std::move(recorded)),
        context_(context),
        batches_(context),
        is_pivot_(calls.size()) {
    PlanDrafts drafts(context, calls);
    paired_ids_ = std::move(drafts.paired_ids);
    if (drafts.has_too_many_conflicts) return;
    const std::vector<PlanPart> layout = lay_out(drafts.nodes).value_or(std::vector<PlanPart>());
    for (const PlanPart& laid_out : layout) {
      Part& part = parts_.emplace_back();
      for (const std::size_t node : laid_out.nodes) {
        for (const std::size_t call : drafts.nodes[node].calls) {
          part.calls.push_back(call);
          is_pivot_[call] = laid_out.is_pivot;
        }
      }
      if (!laid_out.seats.empty())
        part.fused = std::make_unique<FusedPart>(context, drafts, laid_out);
    }
    for (std::size_t i = 0; i < layout.size(); ++i) add_batch(parts_[i], layout[i].followers);
    batches_.seal(drafts);
  }

  detail::Completion* run(const RunRequest& request, Tenant* tenant) override {
    if (context_.graphs.may_refuse(request.stream)) check_against_graphs(request);
    const bool is_as_planned = applies_to(request, tenant);
    const bool is_one_part = is_as_planned && parts_.size() == 1 && parts_[0].fused;
    if (Operation* const whole =
            is_one_part ? parts_[0].fused->submit(request, nullptr, tenant) : nullptr)
      return whole;

    const OpenGroup run(context_, calls.size(), tenant);
    try {
      if (is_as_planned && !is_one_part) {
        post_parts(request, run, tenant);
      } else {
        for (std::size_t i = 0; i < calls.size(); ++i) run.add(post(i, request, tenant));
      }
    } catch (...) {
      run.give_up();
      throw;
    }
    return &run.group();
  }

 private:
  struct Part {
    std::vector<std::size_t> calls;
    std::unique_ptr<FusedPart> fused;  ///< Null unless they are.
    std::optional<std::size_t> batch;
  };

  void add_batch(Part& leader, std::span<const std::size_t> followers) {
    if (followers.empty()) return;
    std::vector<std::size_t> members = leader.calls;
    for (const std::size_t each : followers) members.push_back(parts_[each].calls.front());
    std::ranges::sort(members);
    leader.batch = batches_.add(calls, members);
    for (const std::size_t each : followers) parts_[each].batch = leader.batch;
  }

  /// Whether its halves would pair, and its calls conflict, as the parts have it.
  bool applies_to(const RunRequest& request, const Tenant* tenant) const {
    const auto is_of_pivot = [&](const auto& change) -> bool { return is_pivot_[change.first]; };
    if (parts_.empty() || !std::ranges::all_of(request.changes, is_of_pivot)) return false;
    if (paired_ids_.empty()) return true;
    const Scheduler::Section section(context_.scheduler);
    return !context_.transfers.coordinator()
                .matcher(tenant != nullptr ? tenant->space : 0)
                .has_any_line(paired_ids_);
  }

  void post_parts(const RunRequest& request, const OpenGroup& run, Tenant* tenant) const {
    // With other views, some of a part's calls may no longer need the halves that the others do.
    const Group* own = request.changes.empty() ? &run.group() : nullptr;
    PlanBatches::Run batches(batches_, request, tenant);
    for (const Part& part : parts_) {
      if (part.batch && batches.has(*part.batch)) {
        if (!batches.has_posted(*part.batch)) run.add(batches.post(*part.batch, *service));
        continue;
      }
      if (part.fused) {
        if (Operation* const whole = part.fused->submit(request, own, tenant)) {
          run.add(whole);
          continue;
        }
        own = nullptr;  // Its transfers become halves that the later parts were not laid out for.
      }
      for (const std::size_t call : part.calls) run.add(post(call, request, tenant));
    }
  }

  /// A fused part makes no calls, which would each check this.
  void check_against_graphs(const RunRequest& request) const {
    for (std::size_t index = 0; index < calls.size(); ++index) {
      const Call& call = call_of(index, request);
      detail::for_call(index, call, [&] {
        for (std::size_t i = 0; i < call.views.size(); ++i) {
          context_.graphs.check_eager(
              call.views[i].view(),
              !call.writes(i) || std::holds_alternative<Call::Launch>(call.kind), call.writes(i),
              request.stream_for(call.options.stream), context_.view_pieces);
        }
      });
    }
  }

  [[nodiscard]] const Call& call_of(std::size_t index, const RunRequest& request) const {
    const auto change =
        std::ranges::lower_bound(request.changes, index, {}, &std::pair<std::size_t, Call>::first);
    return change != request.changes.end() && change->first == index ? change->second
                                                                     : calls[index];
  }

  detail::Completion* post(std::size_t index, const RunRequest& request, Tenant* tenant) const {
    const Call& call = call_of(index, request);
    return detail::for_call(index, call, [&] {
      if (is_capturing(context_, call, request))
        raise(Errc::invalid_argument,
              "the stream is part of a graph capture, which a run cannot be; capture the calls "
              "themselves");
      return call.post(*service, request.stream_for(call.options.stream), tenant);
    });
  }

  PlanContext& context_;
  transfer::Matcher::Ids paired_ids_;
  PlanBatches batches_;
  std::vector<Part> parts_;     ///< None if the calls must be made in their own order.
  std::vector<bool> is_pivot_;  ///< By call.
};

}  // namespace

std::shared_ptr<detail::Planned> make_plan(std::shared_ptr<detail::Service> service,
                                           PlanContext& context, std::vector<Call> calls) {
  context.scheduler.check_usable(*context.devices[calls.empty() ? 0 : calls.front().device]);
  return std::shared_ptr<LocalPlan>(new LocalPlan(std::move(service), context, std::move(calls)),
                                    [](LocalPlan* plan) {
                                      if (!plan->service->forked()) delete plan;
                                    });
}

bool for_each_member(PlanContext& context, detail::Completion& completion,
                     const std::function<bool(Operation&)>& visit) {
  auto& operation = static_cast<Operation&>(completion);
  if (!operation.is_group || operation.settled()) return visit(operation);
  Members members = members_of(context, static_cast<Group&>(operation));
  std::stable_partition(members.begin(), members.end(),
                        [](const auto& each) { return !TransferOperation::of(*each); });
  return std::ranges::all_of(members, [&](const auto& member) { return visit(*member); });
}

void for_each_half(PlanContext& context, detail::Completion& completion,
                   const std::function<void(TransferOperation&)>& visit) {
  const auto visit_half = [&](Operation& operation) {
    if (TransferOperation* const half = TransferOperation::of(operation)) visit(*half);
  };
  auto& operation = static_cast<Operation&>(completion);
  if (!operation.is_group) return visit_half(operation);
  const Members members = members_of(context, static_cast<Group&>(operation));
  for (std::size_t i = members.size(); i-- > 0;) visit_half(*members[i]);
}

}  // namespace peerlane::runtime
