#include "scheduler/graph.hpp"

#include <algorithm>
#include <utility>

#include "scheduler/cycle.hpp"
#include "scheduler/device_state.hpp"
#include "scheduler/placement.hpp"

namespace peerlane::scheduler {
namespace {

bool conflict(const Operation& a, const Operation& b) {
  return std::any_of(a.accesses.begin(), a.accesses.end(), [&](const Access& one) {
    return std::any_of(b.accesses.begin(), b.accesses.end(), [&](const Access& other) {
      return (one.writes || other.writes) && overlap(one.area(), other.area());
    });
  });
}

/// Whether a later operation can meet it.
bool is_visible(const Operation& operation) {
  return std::any_of(operation.accesses.begin(), operation.accesses.end(), AccessTable::has);
}

/// Visits what `later` would have waited for through `tombstone`, and really conflicts with.
template <class Visit>
void look_behind(Operation& tombstone, const Operation& later, Visit visit) {
  tombstone.for_each_edge([&](const Edge& edge) {
    if (conflict(*edge.earlier, later)) visit(*edge.earlier);
  });
}

/// Names the operation in its failure, and returns the mark that it leaves: the first cause.
Failure set_failure(Operation& operation, const Failure& cause) {
  operation.failure = make_failure(cause->code(), "{}: {}", operation.full_name(), cause->what());
  if (cause->code() == Errc::dependency_failed) return lasting_mark(cause);
  return make_failure(Errc::dependency_failed,
                      "it needs the result of an operation that failed with {} [{}]; write those "
                      "bytes again, or accept them with clear_failure()",
                      to_string(cause->code()), operation.failure->what());
}

/// What a failed operation leaves on the bytes of one of its writes.
const Failure& mark_for(const Access& access, const Failure& mark) {
  bool is_applications = true;
  access.for_each_region([&](const Region& region) { is_applications &= region.is_applications; });
  if (!is_applications) return mark;
  Failure& own = access.operation->own_mark;
  return own ? own : own = endable_mark(mark);
}

template <class Items, class Step>
void drain(Items& items, Step step) {
  if (items.empty()) return;
  // NOLINTNEXTLINE(modernize-loop-convert): a step may append
  for (std::size_t i = 0; i < items.size(); ++i)
    step(typename Items::value_type(std::move(items[i])));
  items.clear();
}

}  // namespace

Failure Graph::marked_input(const Operation& operation) {
  for (const Access& access : operation.accesses) {
    if (!access.reads) continue;
    if (Failure mark = operation.device.accesses.find_mark(access)) return mark;
  }
  return {};
}

void Graph::admit(Operation& operation, Operation* gate) {
  operation.rank = operation.sequence;
  // Reads first, or the operation's own write could hide whose result it reads.
  for (const bool reads : {true, false}) {
    for (Access& access : operation.accesses) {
      if (access.reads != reads) continue;
      AccessTable& table = operation.device.accesses;
      operation.only_waits ? table.find_conflicts(access, conflicts_)
                           : table.add(access, conflicts_);
    }
  }
  for (std::size_t i = 0, count = conflicts_.size(); i < count; ++i) {
    if (!conflicts_[i].earlier->is_tombstone()) continue;
    flatten(*conflicts_[i].earlier);
    look_behind(*conflicts_[i].earlier, operation, [&](Operation& earlier) {
      conflicts_.push_back({&earlier, false});
    });
  }
  if (gate != nullptr) {
    gate->stage_reached = Stage::fenced;
    ++in_flight_;
    listener_.on_start(*gate);
    conflicts_.push_back({gate, true});
  }

  // One edge for each earlier operation, the strongest. They cannot move once they are linked.
  if (conflicts_.size() > 1)
    std::sort(conflicts_.begin(), conflicts_.end(), [](const auto& a, const auto& b) {
      return std::pair(a.earlier, a.reads_result) > std::pair(b.earlier, b.reads_result);
    });
  for (const auto& [earlier, reads_result] : conflicts_) {
    if (earlier == &operation || earlier->is_tombstone()) continue;
    if (!operation.edges.empty() && operation.edges.back().earlier == earlier) continue;
    Edge& edge = operation.edges.emplace_back();
    edge.earlier = earlier;
    edge.reads_result = reads_result;
  }
  for (Edge& edge : operation.edges) link(edge, *edge.earlier, operation);
  for (const Conflict& each : conflicts_) {
    if (each.earlier->is_tombstone()) release_if_hidden(*each.earlier);
  }
  conflicts_.clear();
  starting_.push_back(&operation);
}

void Graph::reject(Operation& operation, const Failure& cause) {
  const Failure mark = set_failure(operation, cause);
  for (const Access& access : operation.accesses) {
    if (operation.marks(access))
      operation.device.accesses.set_mark(access.area(), mark_for(access, mark));
  }
  listener_.on_withdrawn(operation, cause);
  listener_.on_settled(operation);
  listener_.on_retired(operation);
}

void Graph::pair(Operation& newest, Operation& partner) {
  if (const Failure cycle = order_pair(newest, partner)) {
    fail(partner, cycle);
    fail(newest, cycle);
    return;
  }
  newest.partner = &partner;
  partner.partner = &newest;
}

void Graph::fenced(Operation& operation, const backend::FencePtr& fence) {
  for (Operation* each : {&operation, operation.partner}) {
    if (each == nullptr) continue;
    each->fence = fence;
    advance(*each, Stage::fenced);
    if (each->watched) listener_.on_fenced(*each);
  }
}

void Graph::finished(Operation& operation) {
  if (!operation.is_external) --in_flight_;
  if (operation.lane != nullptr) Lanes::leave(*operation.lane, &operation);
  for (Operation* each : {&operation, operation.partner}) {
    if (each != nullptr) advance(*each, Stage::finished);
  }
  retiring_.push_back(&operation);
}

void Graph::sever(Operation& receive, const Failure& fault) {
  receive.severed = receive.device.saw_severed = true;
  // What has not started will wait for it to retire. What has may overtake, and only a write harms.
  const auto may_harm = [](const Edge& edge) {
    const Operation& later = *edge.later;
    return later.stage_reached != Stage::held &&
           (!later.followers.empty() ||
            std::any_of(later.accesses.begin(), later.accesses.end(),
                        [](const Access& access) { return access.writes; }));
  };
  if (std::none_of(receive.followers.begin(), receive.followers.end(), may_harm)) return;
  const Failure cause = make_failure(
      Errc::device_lost, "later work may have overtaken it when another device was lost [{}]",
      fault->what());
  for (std::vector<Operation*> open{&receive}; !open.empty();) {
    Operation& next = *open.back();
    open.pop_back();
    next.for_each_edge([&](const Edge& edge) {
      Operation& earlier = *edge.earlier;
      if (earlier.is_gate || earlier.stage_reached == Stage::finished ||
          std::exchange(earlier.severed, true))
        return;
      fail(earlier, cause);
      open.push_back(&earlier);
    });
  }
}

// Failures go first, so that nothing starts or succeeds that one of them would reach.
void Graph::run() {
  drain(failing_, [&](const Failing& next) { apply_failure(*next.operation, next.cause); });
  drain(retiring_, [&](Operation* next) { try_retire(*next); });
  drain(starting_, [&](Operation* next) { try_start(*next); });
}

void Graph::link(Edge& edge, Operation& earlier, Operation& later) {
  edge.earlier = &earlier;
  edge.later = &later;
  earlier.followers.push_back(edge);
  ++later.live_edges;
  ++edges_;
  if (earlier.work != later.work) earlier.fence_wanted.store(true, std::memory_order_relaxed);
}

void Graph::try_start(Operation& operation) {
  if (operation.stage_reached != Stage::held || operation.failure || operation.blockers > 0) return;
  Operation* lead = &operation;
  if (operation.role != Role::alone) {
    if (operation.partner == nullptr || operation.partner->blockers > 0) return;
    if (operation.role == Role::follower) lead = operation.partner;
  }
  if (place(*lead)) start(*lead);
}

void Graph::start(Operation& lead) {
  if (!lead.is_external) ++in_flight_;
  for (Operation* each : {&lead, lead.partner}) {
    if (each != nullptr) advance(*each, Stage::queued);
  }
  listener_.on_start(lead);
}

void Graph::advance(Operation& operation, Stage stage) {
  operation.stage_reached = stage;
  for (Edge& edge : operation.followers) {
    if (edge.awaited <= stage) unblock(edge);
  }
}

void Graph::unblock(Edge& edge) {
  if (std::exchange(edge.awaited, Stage::held) == Stage::held) return;
  if (--edge.later->blockers == 0) starting_.push_back(edge.later);
}

void Graph::detach(Edge& edge) {
  unblock(edge);
  if (edge.later->live_edges == 1)
    edge.later->device.journal.note_cleared(*edge.later, *edge.earlier);
  edge.earlier = nullptr;
  --edges_;
  Operation& later = *edge.later;
  if (--later.live_edges == 0 && (later.stage_reached == Stage::finished || later.failure)) {
    retiring_.push_back(&later);
  }
}

void Graph::apply_failure(Operation& operation, const Failure& cause) {
  if (operation.failure) return;
  const Failure mark = set_failure(operation, cause);
  operation.is_failed.store(true, std::memory_order_release);
  for (Access& access : operation.accesses) {
    if (operation.marks(access))
      operation.device.accesses.mark_written(access, mark_for(access, mark));
  }
  if (operation.partner != nullptr) fail(*operation.partner, cause);
  if (operation.is_external) listener_.on_aborted(operation, cause);
  for (const Edge& edge : operation.followers) {
    if (edge.reads_result) fail(*edge.later, mark);
  }
  // Once started, it may still be writing, and settles only when the device is done with it.
  if (operation.stage_reached != Stage::held) return;

  operation.partner = nullptr;
  // Only its writes hide earlier work.
  for (Access& access : operation.accesses) {
    if (!access.writes) operation.device.accesses.remove(access);
  }
  // While it stays, tombstones behind it inherit only once they are met. Else, cancelling a chain
  // from its end would make each of them inherit from every one before it.
  const bool stays = is_visible(operation);
  for (auto next = operation.followers.begin(); next != operation.followers.end();) {
    if (Edge& edge = *next++; !stays || !edge.later->is_tombstone()) bypass(edge);
  }
  release_if_hidden(operation);
  listener_.on_withdrawn(operation, cause);
  listener_.on_settled(operation);
  retiring_.push_back(&operation);
}

void Graph::bypass(Edge& edge) {
  Operation& tombstone = *edge.earlier;
  Operation& later = *edge.later;
  auto& inherited = later.inherited_edges;
  look_behind(tombstone, later, [&](Operation& earlier) {
    if (!inherited) inherited = std::make_unique<std::map<std::uint64_t, Edge>>();
    const auto [entry, is_new] = inherited->try_emplace(earlier.sequence);
    if (is_new) link(entry->second, earlier, later);
  });
  tombstone.followers.erase(tombstone.followers.iterator_to(edge));
  detach(edge);
  if (!inherited) return;
  const auto entry = inherited->find(tombstone.sequence);
  if (entry != inherited->end() && &entry->second == &edge) inherited->erase(entry);
}

// The earliest go first, so that each tombstone of a chain is passed once.
void Graph::flatten(Operation& tombstone) {
  std::vector<std::pair<Operation*, Edge*>> steps{{&tombstone, nullptr}};
  while (!steps.empty()) {
    const auto [earlier, to_bypass] = steps.back();
    steps.pop_back();
    if (to_bypass != nullptr) {
      bypass(*to_bypass);
      release_if_hidden(*earlier);
      continue;
    }
    earlier->for_each_edge([&](Edge& edge) {
      if (edge.earlier->is_tombstone())
        steps.insert(steps.end(), {{edge.earlier, &edge}, {edge.earlier, nullptr}});
    });
  }
}

void Graph::release_if_hidden(Operation& tombstone) {
  if (!tombstone.followers.empty() || is_visible(tombstone)) return;
  tombstone.for_each_edge([&](Edge& edge) {
    edge.earlier->followers.erase(edge.earlier->followers.iterator_to(edge));
    detach(edge);
  });
}

void Graph::try_retire(Operation& operation) {
  if (operation.retired || operation.live_edges > 0) return;
  if (operation.is_tombstone()) return retire(operation);
  if (operation.stage_reached != Stage::finished) return;

  Operation* first = &operation;
  Operation* second = operation.partner;
  if (second != nullptr) {
    if (second->live_edges > 0) return;
    if (operation.role == Role::follower) std::swap(first, second);
  }
  for (Operation* each : {first, second}) {
    if (each == nullptr) continue;
    if (!each->is_gate) listener_.on_settled(*each);
    retire(*each);
  }
}

void Graph::retire(Operation& operation) {
  operation.retired = true;
  operation.fence.reset();
  for (Access& access : operation.accesses) operation.device.accesses.remove(access);
  operation.followers.clear_and_dispose([&](Edge* edge) { detach(*edge); });
  listener_.on_retired(operation);
}

}  // namespace peerlane::scheduler
