#include "runtime/fused_part.hpp"

#include "runtime/access_summary.hpp"
#include "runtime/launch_operations.hpp"
#include "runtime/memory_operations.hpp"
#include "scheduler/prospects.hpp"

namespace peerlane::runtime {

namespace {

/// No memory lies there. A run that touches nothing reads it, and so still uses a holder.
constexpr Extent nowhere{Address{1} << 62, (Address{1} << 62) + 1};

}  // namespace

/// Destroyed on a thread of the application's, or on that of the callbacks.
struct FusedPart::Contents {
  Contents(Scheduler& by, DeviceState& first)
      : scheduler(by), sequence(*first.context, first.server.copier) {}
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() {
    for (const auto& [region, device] : regions) scheduler.drop(*device, *region);
  }

  /// Returns its place in the sequence.
  device::Sequence::Place add(std::span<const Draft<Operation>> node,
                              device::Sequence::Place after) {
    Operation& first = *node.front();
    if (auto* const launch = dynamic_cast<LaunchOperation*>(&first))
      return sequence.add(std::move(launch->prepared));
    if (const auto* const fill = dynamic_cast<FillOperation*>(&first))
      return sequence.add_fill(fill->view, fill->pattern);
    const auto& send = static_cast<const TransferOperation&>(first);
    bytes += send.view.size();
    return sequence.add_copy(send.target->view, send.view, send.alone, after);
  }

  void hold(const Operation& operation) {
    const Scheduler::Section section(scheduler);
    for (const scheduler::Access& access : operation.accesses) {
      access.for_each_region([&](Region& region) {
        if (regions.try_emplace(&region, &operation.device).second) ++region.uses;
      });
    }
  }

  Scheduler& scheduler;
  device::Sequence sequence;
  std::size_t calls = 0;
  std::uint64_t bytes = 0;                      ///< Of its transfers.
  std::array<std::vector<Touched>, 2> touched;  ///< By seat.
  boost::unordered_flat_map<Region*, DeviceState*> regions;
  /// By seat, its last run while that is unsettled. Guarded by the scheduler's lock.
  std::array<Operation*, 2> latest{};
};

struct FusedPart::Run final : Operation {
  Run(DeviceState& where, PlanContext& runtime, Contents& shared)
      : Operation(where, Work::compute),
        context(runtime),
        contents(shared),
        calls(shared.calls),
        bytes(shared.bytes) {
    is_fused = true;
  }
  ~Run() override {
    if (other != nullptr) context.store.release(other);
  }

  [[nodiscard]] std::string describe() const override {
    return fmt::format("run of {} fused calls", calls);
  }
  [[nodiscard]] std::uint64_t size() const override { return bytes; }
  void issue(backend::Stream& stream) override { contents.sequence.issue(stream); }
  void end_own_mark() const noexcept override {
    Operation::end_own_mark();
    if (other != nullptr) other->end_own_mark();
  }
  // Its holder's owner is let go only after the lock.
  std::shared_ptr<const void> conclude(Time /*now*/) override {
    if (!failure && face == this) context.fused_bytes += bytes;
    std::ranges::replace(contents.latest, this, nullptr);
    return {};
  }

  PlanContext& context;
  Contents& contents;  ///< Until it has settled.
  const std::size_t calls;
  const std::uint64_t bytes;
  Operation* other = nullptr;  ///< Of the first half: a reference to the second.
};

FusedPart::FusedPart(PlanContext& context, PlanDrafts& drafts, const PlanPart& part)
    : context_(context), seats_(part.seats) {
  const auto contents =
      std::make_shared<Contents>(context.scheduler, *context.devices[seats_[0].device]);
  std::array<AccessSummary, 2> summaries;
  boost::unordered_flat_map<std::size_t, device::Sequence::Place> places;
  for (const std::size_t node : part.nodes) {
    device::Sequence::Place after = 0;
    for (const PlanNode::Need& need : drafts.nodes[node].needs) {
      if (const auto found = places.find(need.node); found != places.end())
        after = std::max(after, found->second);
    }
    const auto& operations = drafts.operations[node];
    places[node] = contents->add({operations.data(), operations.size()}, after);
    contents->calls += drafts.nodes[node].calls.size();
    for (const Draft<Operation>& operation : operations) {
      summaries[operation->device.index == seats_[0].device ? 0 : 1].add(*operation);
      contents->hold(*operation);
    }
  }
  contents->sequence.seal();
  for (std::size_t seat = 0; seat < seats_.size(); ++seat) {
    contents->touched[seat] = summaries[seat].finish();
    if (contents->touched[seat].empty()) contents->touched[seat].push_back({{nowhere}, true});
  }
  std::array holders{std::make_unique<Region>(), std::make_unique<Region>()};
  holders[1]->is_applications = true;
  holders[0]->owner = holders[1]->owner = contents;
  holders_ = {holders[0].release(), holders[1].release()};
  contents_ = contents.get();
}

FusedPart::~FusedPart() {
  for (Region* holder : holders_)
    context_.scheduler.drop(*context_.devices[seats_[0].device], *holder);
}

Draft<FusedPart::Run> FusedPart::draft(std::size_t seat) {
  auto run = context_.store.make<Run>(*context_.devices[seats_[seat].device], context_, *contents_);
  run->accesses.reserve(contents_->touched[seat].size());
  for (const Touched& each : contents_->touched[seat])
    each.add_to(*run, *holders_[each.is_applications ? 1 : 0]);
  if (seats_.size() == 2) run->role = seat == 0 ? scheduler::Role::lead : scheduler::Role::follower;
  return run;
}

Operation* FusedPart::submit(const detail::RunRequest& request, const scheduler::Group* own,
                             Tenant* tenant) {
  Scheduler& scheduler = context_.scheduler;
  boost::container::static_vector<Draft<Run>, 2> drafts;
  boost::container::static_vector<Operation*, 2> runs;
  boost::container::static_vector<Preparation, 2> preparations;
  for (const Seat& seat : seats_) {
    LocalDevice& device = *context_.devices[seat.device];
    if (!device.profiles.empty()) return nullptr;
    Stream stream = request.stream_for(seat.stream);
    if (const Stream first = request.stream_for(seats_[0].stream);
        !runs.empty() && first && first.handle() == stream.handle() &&
        device.context == runs[0]->device.context)
      stream = {};
    preparations.push_back(scheduler.prepare(device, stream, tenant));
    runs.push_back(drafts.emplace_back(draft(runs.size())).get());
  }
  Run& lead = *drafts[0];

  Scheduler::Section section(scheduler);
  if (section.admission().wait_for_room(section, lead, tenant, never, [] { return false; }))
    return nullptr;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (section.refusal(*runs[i], preparations[i].failure)) return nullptr;
  }
  if (!scheduler::are_sure_to_run({runs.data(), runs.size()}, own)) return nullptr;
  lead.share();
  for (std::size_t i = 0; i < runs.size(); ++i) {
    runs[i]->face = &lead;
    section.enter(*drafts[i].release(), {}, preparations[i]);
  }
  if (runs.size() == 2) {
    (lead.other = runs[1])->retain();
    section.graph().pair(*runs[1], lead);
  }
  section.graph().run();

  // A run follows the last by what both write, so later work need meet only the newer one's reads.
  // Else each run of a long queue would have to be compared with all before it.
  const bool takes_over =
      lead.stage_reached != scheduler::Stage::held && std::ranges::any_of(runs, [](Operation* run) {
        return std::ranges::any_of(run->accesses, &scheduler::Access::writes);
      });
  for (std::size_t i = 0; i < runs.size() && !runs[i]->settled(); ++i) {
    Operation* const last = std::exchange(contents_->latest[i], runs[i]);
    if (last == nullptr || !takes_over) continue;
    for (scheduler::Access& access : last->accesses) {
      if (!access.writes) last->device.accesses.remove(access);
    }
  }
  return &lead;
}

}  // namespace peerlane::runtime
