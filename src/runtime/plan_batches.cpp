#include "runtime/plan_batches.hpp"

#include "net/crypto.hpp"
#include "runtime/access_summary.hpp"
#include "scheduler/prospects.hpp"

namespace peerlane::runtime {
namespace {

using detail::Call;
using State = transfer::Agreement::State;

/// Fewer are posted sooner than they are agreed on.
constexpr std::size_t min_members = 8;
/// About what it takes to post one, which bounds the loss if the peer does not come.
constexpr std::chrono::microseconds patience_per_half{4};

struct Outline final : Operation {
  explicit Outline(DeviceState& where) : Operation(where, Work::compute) {}
  [[nodiscard]] std::string describe() const override { return "a plan's bytes"; }

  Region region;
};

std::shared_ptr<const transfer::Batch> batch_of(std::span<const Call> calls,
                                                std::span<const std::size_t> members) {
  std::vector<std::uint64_t> ids;
  std::string shape;
  for (const std::size_t member : members) {
    const detail::HeldView& view = calls[member].views.front();
    const std::string manifest = view.manifest.encoded();
    ids.push_back(std::get<Call::Half>(calls[member].kind).id);
    shape += fmt::format("{} {} {}", view.extent.size(), manifest.size(), manifest);
  }
  return std::make_shared<const transfer::Batch>(std::move(ids), shape);
}

}  // namespace

std::optional<std::size_t> PlanBatches::add(std::span<const Call> calls,
                                            std::span<const std::size_t> members) {
  if (members.size() < min_members || members.size() > context_.view_pieces) return {};
  detail::Concatenation own(context_.view_pieces);
  ViewBuilder theirs(context_.view_pieces);
  for (const std::size_t member : members) {
    own.add(calls[member].views.front().memory, calls[member].views.front().view());
    if (const auto* const access = std::get_if<Call::Access>(&calls[member].kind))
      theirs.add(access->remote.bytes, true);
  }
  if (own.empty()) return {};
  Entry entry{calls[members.front()], members.size(), nullptr};
  entry.whole.views = {std::move(own).finish()};
  if (auto* const access = std::get_if<Call::Access>(&entry.whole.kind)) {
    access->theirs = {};
    access->remote.bytes = std::move(theirs).finish();
    if (access->side == Side::send &&
        footprint_of(access->remote.bytes, context_.view_pieces).named_twice)
      return {};
  } else {
    entry.halves = batch_of(calls, members);
  }
  entries_.push_back(std::move(entry));
  return entries_.size() - 1;
}

void PlanBatches::seal(const PlanDrafts& drafts) {
  if (entries_.empty()) return;
  for (const auto& device : context_.devices) {
    auto outline = context_.store.make<Outline>(*device);
    AccessSummary summary;
    for (const auto& node : drafts.operations) {
      for (const Draft<Operation>& operation : node) {
        if (&operation->device != device.get()) continue;
        const auto is_listed = [](const scheduler::Access& each) {
          return each.area().pieces() > Call::max_fused_pieces;
        };
        if (std::ranges::none_of(operation->accesses, is_listed)) {
          summary.add(*operation);
          continue;
        }
        for (const scheduler::Access& each : operation->accesses)
          Touched{each.area(), each.reads, each.writes}.add_to(*outline, outline->region);
      }
    }
    for (const Touched& each : summary.finish()) each.add_to(*outline, outline->region);
    if (!outline->accesses.empty()) outlines_.emplace_back(std::move(outline));
  }
}

bool PlanBatches::is_clear(const detail::RunRequest& request) const {
  for (const Entry& each : entries_) {
    if (is_capturing(context_, each.whole, request)) return false;
  }
  const Scheduler::Section section(context_.scheduler);
  return std::ranges::all_of(outlines_, [&](const Draft<Operation>& each) {
    Operation* const outline = each.get();
    return !section.refusal(*outline, {}) && scheduler::are_sure_to_run({&outline, 1}, nullptr);
  });
}

PlanBatches::Run::Run(const PlanBatches& batches, const detail::RunRequest& request, Tenant* tenant)
    : batches_(batches), request_(request), tenant_(tenant) {
  if (batches.entries_.empty() || !request.changes.empty() || !batches.is_clear(request)) return;
  std::chrono::nanoseconds patience{};
  for (const auto& [whole, members, halves] : batches.entries_) {
    transfer::Negotiation& next = negotiations_.emplace_back();
    if (!halves) {
      next.state = State::agreed;
      continue;
    }
    next.side = std::get<Call::Half>(whole.kind).side;
    next.batch = halves;
    if (next.side == Side::send) next.id = net::random_token();
    next.peer = batches.context_.peers.find(whole.options.peer, 0);
    next.timeout = whole.options.timeout;
    patience += members * patience_per_half;
  }
  transfer::negotiate(negotiations_, patience);
}

detail::Completion* PlanBatches::Run::post(std::size_t batch, detail::Service& service) {
  const Call& whole = batches_.entries_[batch].whole;
  detail::Completion* const posted =
      negotiations_[batch].batch
          ? post_half(batch, {})
          : whole.post(service, request_.stream_for(whole.options.stream), tenant_);
  next_ = batch + 1;
  return posted;
}

PlanBatches::Run::~Run() {
  for (std::size_t batch = next_; batch < negotiations_.size(); ++batch) {
    if (!negotiations_[batch].batch || !has(batch)) continue;
    attempt([&] {
      Operation* const half =
          post_half(batch, make_failure(Errc::cancelled, "its run has thrown; run both again"));
      half->mark_seen();
      batches_.context_.store.release(half);
    });
  }
}

Operation* PlanBatches::Run::post_half(std::size_t batch, const Failure& refusal) {
  const transfer::Negotiation& agreed = negotiations_[batch];
  const Call& whole = batches_.entries_[batch].whole;
  Transfers& transfers = batches_.context_.transfers;
  detail::View view = whole.views.front().view();
  if (refusal) view = {view.memory, {}};
  auto half =
      transfers.make_half<PeerOperation>(agreed.side, agreed.id, view, whole.options, tenant_);
  half->peer_transfer->batch = agreed.batch;
  half->peer_transfer->incarnation = agreed.incarnation;
  return refusal ? transfers.submit_to_peer(
                       std::move(half), {{nullptr, {&batches_.context_.store}}, refusal, tenant_})
                 : transfers.post_to_peer(std::move(half), view,
                                          request_.stream_for(whole.options.stream), tenant_);
}

}  // namespace peerlane::runtime
