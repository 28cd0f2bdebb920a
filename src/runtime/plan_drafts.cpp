#include "runtime/plan_drafts.hpp"

#include <deque>
#include <map>
#include <tuple>

#include "device/sequence.hpp"
#include "runtime/launch_calls.hpp"

namespace peerlane::runtime {
namespace {

using detail::Call;
using device::Sequence;

/// Null unless it is a send or a receive within the runtime.
const Call::Half* local_half(const PlanContext& context, const Call& call) {
  return context.peers.is_self(call.options.peer) ? std::get_if<Call::Half>(&call.kind) : nullptr;
}

transfer::Matcher::Ids find_paired_ids(const PlanContext& context, std::span<const Call> calls) {
  struct Use {
    std::int64_t lead = 0;  ///< Of the sends.
    std::size_t sender = 0;
    bool is_ambiguous = false;
  };
  boost::unordered_flat_map<std::uint64_t, Use> uses;
  for (const Call& call : calls) {
    const Call::Half* const half = local_half(context, call);
    if (half == nullptr) continue;
    Use& use = uses[half->id];
    if (half->side == Side::send) {
      use.is_ambiguous |= use.lead > 0 && use.sender != call.device;
      use.sender = call.device;
    }
    use.lead += half->side == Side::send ? 1 : -1;
  }
  transfer::Matcher::Ids ids;
  for (const auto& [id, use] : uses) {
    if (use.lead == 0 && !use.is_ambiguous) ids.insert(id);
  }
  return ids;
}

bool is_listed(const detail::HeldView& view) {
  return view.layout && view.layout->selection.pattern->is_table();
}

/// A larger transfer takes longer than its post, and gains more by ending on its own.
constexpr std::uint64_t max_batched_bytes = 1 << 20;

/// What the calls of a batch have in common. It is checked, and fails, as the first of them would.
struct Kin {
  auto operator<=>(const Kin&) const = default;  // NOLINT(modernize-use-nullptr): it sees a 0

  std::string_view peer;
  Side side;
  /// Its id, size and incarnation, which a node's client may state anew for each call.
  std::optional<std::array<std::uint64_t, 3>> exposure;
  std::size_t device;
  bool is_in_place;
  bool is_applications;  ///< Marks on such memory end in a way of their own.
  std::optional<void*> stream;
  std::int64_t timeout;
  bool awaits_lost_peer;
  std::optional<Route> route;
};

class Drafter {
 public:
  Drafter(PlanContext& context, PlanDrafts& drafts, std::span<const Call> calls)
      : context_(context), drafts_(drafts), calls_(calls), tables_(context.devices.size()) {}
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  ~Drafter() {
    for (auto& [operation, node] : node_of_) {
      for (scheduler::Access& access : operation->accesses)
        tables_[operation->device.index].remove(access);
    }
  }

  void add(std::size_t index) {
    const Call& call = calls_[index];
    const std::size_t number = node_for(call);
    PlanNode& node = drafts_.nodes[number];
    node.calls.push_back(index);
    node.may_change |= std::ranges::any_of(call.views, is_listed);
    if (std::holds_alternative<Call::Launch>(call.kind)) {
      add_launch(number, call);
    } else if (const auto* const fill = std::get_if<Call::Fill>(&call.kind)) {
      add_fill(number, call, fill->pattern);
    } else {
      add_transfer(number, call);
    }
    for (const Draft<Operation>& operation : drafts_.operations[number]) {
      for (const scheduler::Access& access : operation->accesses) {
        if (node.may_change || access.area().pieces() > Call::max_fused_pieces) node.seats.clear();
      }
    }
    if (!node.seats.empty()) node.context = context_.devices[node.seats[0].device]->context.get();
  }

 private:
  std::size_t node_for(const Call& call) {
    const std::size_t next = drafts_.nodes.size();
    if (const Call::Half* const half = local_half(context_, call);
        half != nullptr && drafts_.paired_ids.contains(half->id)) {
      if (const auto waiting = unpaired_.lower_bound({half->id, transfer::opposite(half->side)});
          waiting != unpaired_.end() &&
          waiting->first == std::pair(half->id, transfer::opposite(half->side)))
        return unpaired_.extract(waiting).mapped();
      unpaired_.insert({{half->id, half->side}, next});
    }
    drafts_.nodes.emplace_back();
    drafts_.operations.emplace_back();
    return next;
  }

  void add_launch(std::size_t node, const Call& call) {
    LocalDevice& device = *context_.devices[call.device];
    auto launch = context_.store.make<LaunchOperation>(device);
    call.with_request({}, [&](const detail::LaunchRequest& request) {
      const bool is_checked = LaunchCalls::prepare(*launch, request);
      LaunchCalls::declare(*launch, request, context_.view_pieces);
      if (request.grid != nullptr) touch(*launch, *request.grid, true, false, context_.view_pieces);
      if (!is_checked && Sequence::takes(launch->prepared))
        drafts_.nodes[node].seats = {{call.device, call.options.stream}};
    });
    enter(node, std::move(launch));
  }

  void add_fill(std::size_t node, const Call& call, std::string_view pattern) {
    const detail::View to = call.views.front().view();
    const LocalMemory& memory = memory_of(to);
    auto fill = context_.store.make<FillOperation>(memory.state, to.selection());
    for (std::size_t at = 0; at < sizeof fill->pattern; at += pattern.size())
      pattern.copy(reinterpret_cast<char*>(&fill->pattern) + at, pattern.size());
    touch(*fill, to, false, true, context_.view_pieces);
    if (!memory.region.reach.is_pinned &&
        Sequence::takes_fill(memory.state.server.copier, fill->view))
      drafts_.nodes[node].seats = {{call.device, call.options.stream}};
    enter(node, std::move(fill));
  }

  void add_transfer(std::size_t node, const Call& call) {
    const auto add_half = [&](Side side, const detail::HeldView& view) {
      enter(node, context_.transfers.make_half(side, 0, view.view(), call.options, nullptr));
    };
    const std::string& peer = call.options.peer;
    if (const auto* const access = std::get_if<Call::Access>(&call.kind)) {
      check_message_size(access->notification.size());
      drafts_.nodes[node].may_change |= access->remote.bytes.pattern != nullptr;
      if (!access->notify_id && !access->remote.bytes.pattern)
        find_kin(node, call, access->side, access->remote.exposed.get());
      return add_half(access->side, call.views.front());
    }
    if (const auto* const half = std::get_if<Call::Half>(&call.kind)) {
      const bool is_local = context_.peers.is_self(peer);
      if (!is_local && !context_.peers.find(peer, 0)) transfer::raise_unknown_peer(peer);
      drafts_.nodes[node].takes_turn = !is_local || !drafts_.paired_ids.contains(half->id);
      if (!is_local) {
        const auto [last, is_first] = last_turns_.try_emplace({peer, half->side, half->id}, node);
        if (!is_first) drafts_.nodes[node].turn_before = std::exchange(last->second, node);
        find_kin(node, call, half->side, nullptr);
      }
      add_half(half->side, call.views.front());
    } else {
      Transfers::check_copy(context_.peers, call.options);
      add_half(Side::send, call.views.front());
      add_half(Side::receive, call.views.back());
    }
    if (drafts_.operations[node].size() == 2) plan_pair(node);
  }

  /// `exposed` is null for a half.
  void find_kin(std::size_t node, const Call& call, Side side, const detail::Exposed* exposed) {
    const detail::HeldView& view = call.views.front();
    const auto& [stream, named, timeout, route] = call.options;
    const std::string& peer = exposed != nullptr ? exposed->peer : named;
    const auto exposure =
        exposed != nullptr
            ? std::optional(std::array{exposed->id, exposed->size, exposed->incarnation})
            : std::nullopt;
    if (view.layout || view.extent.size() > max_batched_bytes || context_.peers.is_self(peer))
      return;
    const Kin kin{peer,
                  side,
                  exposure,
                  call.device,
                  view.memory->in_place,
                  memory_of(view.view()).region.is_applications,
                  stream ? std::optional(stream.handle()) : std::nullopt,
                  timeout.count(),
                  timeout.awaits_lost_peer(),
                  route};
    auto& [number, pieces] = kins_[kin];
    // The owner lists the pieces of a batch's bytes, and in its exposure each byte may be one.
    const std::uint64_t more = exposure ? view.extent.size() : 0;
    if (number == 0 || pieces + more > context_.view_pieces) {
      number = ++last_kin_;
      pieces = 0;
    }
    pieces += more;
    drafts_.nodes[node].kin = number;
  }

  // One that cannot be copied is left unfused, and fails in each run as its calls would.
  void plan_pair(std::size_t number) {
    auto& halves = drafts_.operations[number];
    PlanNode& node = drafts_.nodes[number];
    std::array streams{calls_[node.calls.front()].options.stream,
                       calls_[node.calls.back()].options.stream};
    if (halves[0]->role != scheduler::Role::lead) {
      std::swap(halves[0], halves[1]);
      std::swap(streams[0], streams[1]);
    }
    auto& send = static_cast<TransferOperation&>(*halves[0]);
    auto& receive = static_cast<TransferOperation&>(*halves[1]);
    const bool overlaps = !send.accesses.empty() && !receive.accesses.empty() &&
                          overlap(send.accesses[0].area(), receive.accesses[0].area());
    transfer::RouteChoice choice;
    if (context_.transfers.coordinator().choose(send, receive, overlaps, choice) ||
        choice.route != Route::direct || choice.pulls || send.reach.is_pinned ||
        receive.reach.is_pinned || send.plan(receive, choice) ||
        !Sequence::takes_copy(send.device.server.copier, receive.view, send.view, send.ends()))
      return;
    node.seats = {{send.device_index, streams[0]}};
    if (receive.device_index != send.device_index) {
      node.seats.push_back({receive.device_index, streams[1]});
    } else if (streams[0] || streams[1]) {
      if (!streams[0] || !streams[1] || streams[0].handle() != streams[1].handle())
        node.seats.clear();
    }
  }

  void enter(std::size_t node, Draft<Operation> draft) {
    Operation& operation = *drafts_.operations[node].emplace_back(std::move(draft));
    if (drafts_.has_too_many_conflicts) return;
    node_of_[&operation] = node;
    std::vector<scheduler::Conflict> conflicts;
    for (const bool reads : {true, false}) {
      for (scheduler::Access& access : operation.accesses) {
        if (access.reads == reads) tables_[operation.device.index].add(access, conflicts);
      }
    }
    for (const auto& [earlier, reads_result] : conflicts) {
      if (earlier != &operation)
        drafts_.nodes[node].needs.push_back({node_of_.at(earlier), reads_result});
    }
    drafts_.has_too_many_conflicts = (conflicts_ += conflicts.size()) > context_.max_conflicts;
  }

  PlanContext& context_;
  PlanDrafts& drafts_;
  const std::span<const Call> calls_;
  std::deque<scheduler::AccessTable> tables_;  ///< By device.
  boost::unordered_flat_map<Operation*, std::size_t> node_of_;
  std::uint64_t conflicts_ = 0;
  /// Of each, its latest number, and how many pieces the calls of that number may have at most.
  std::map<Kin, std::pair<std::size_t, std::uint64_t>> kins_;
  std::size_t last_kin_ = 0;
  /// By peer, side and id, the last node.
  std::map<std::tuple<std::string_view, Side, std::uint64_t>, std::size_t> last_turns_;
  std::multimap<std::pair<std::uint64_t, Side>, std::size_t> unpaired_;  ///< Their nodes, in order.
};

}  // namespace

bool is_capturing(const PlanContext& context, const Call& call, const detail::RunRequest& request) {
  bool is_captured = false;
  if (const Stream stream = request.stream_for(call.options.stream))
    attempt(
        [&] { is_captured = context.devices[call.device]->context->capture(stream) != nullptr; });
  return is_captured;
}

PlanDrafts::PlanDrafts(PlanContext& context, std::span<const Call> calls)
    : paired_ids(find_paired_ids(context, calls)) {
  Drafter drafter(context, *this, calls);
  for (std::size_t i = 0; i < calls.size(); ++i)
    detail::for_call(i, calls[i], [&] { drafter.add(i); });
}

}  // namespace peerlane::runtime
