#include "runtime/plan_layout.hpp"

#include <algorithm>
#include <map>
#include <queue>
#include <tuple>

namespace peerlane::runtime {
namespace {

/// Each node comes after those that it needs, and else in the order of the last calls.
std::vector<std::size_t> sorted(std::span<const PlanNode> nodes) {
  std::vector<std::vector<std::size_t>> followers(nodes.size());
  std::vector<std::size_t> lacking(nodes.size());
  using Entry = std::pair<std::size_t, std::size_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const PlanNode::Need& need : nodes[i].needs) followers[need.node].push_back(i);
    if (lacking[i] = nodes[i].needs.size(); lacking[i] == 0)
      ready.emplace(nodes[i].calls.back(), i);
  }
  std::vector<std::size_t> order;
  while (!ready.empty()) {
    order.push_back(ready.top().second);
    ready.pop();
    for (const std::size_t next : followers[order.back()]) {
      if (--lacking[next] == 0) ready.emplace(nodes[next].calls.back(), next);
    }
  }
  return order;
}

/// Numbers the sets of *causes* that nodes depend on: what may be long in coming, or may fail.
class Causes {
 public:
  /// A cause is an even number. The next one stands for reading its result.
  using Set = std::vector<std::size_t>;

  std::size_t fresh() noexcept { return next_ += 2; }
  std::size_t of(Stream stream) {
    const auto [found, is_new] = streams_.try_emplace(stream.handle());
    return is_new ? found->second = fresh() : found->second;
  }

  /// Equal results are equal sets. A long one becomes a cause of its own, which bounds the work.
  const Set* intern(Set set) {
    constexpr std::size_t max_size = 64;
    std::ranges::sort(set);
    set.erase(std::unique(set.begin(), set.end()), set.end());
    const auto [found, is_new] = known_.try_emplace(std::move(set));
    if (is_new && found->first.size() > max_size) found->second = {fresh(), next_ + 1};
    return found->second.empty() ? &found->first : intern(found->second);
  }

 private:
  std::size_t next_ = 0;
  std::map<void*, std::size_t> streams_;
  std::map<Set, Set> known_;
};

/// Adds `more` to `seats`, if they fit.
bool merge(Seats& seats, const Seats& more) {
  Seats all = seats;
  for (const Seat& seat : more) {
    const auto same = std::ranges::find(all, seat.device, &Seat::device);
    if (same == all.end() ? all.size() == Seats::static_capacity
                          : static_cast<bool>(same->stream) != static_cast<bool>(seat.stream) ||
                                same->stream.handle() != seat.stream.handle())
      return false;
    if (same == all.end()) all.push_back(seat);
  }
  seats = all;
  return true;
}

class Layout {
 public:
  explicit Layout(std::span<const PlanNode> nodes) : nodes_(nodes), placed_(nodes.size()) {}

  /// After those that it needs.
  void place(std::size_t index) {
    const PlanNode& node = nodes_[index];
    const Causes::Set* causes = causes_of(node);
    const std::size_t leader = leader_for(node, causes);
    // A run may have no batch, so each of its members keeps its own place.
    const bool follows = node.seats.empty() && !parts[leader].nodes.empty();
    const std::size_t part = follows ? add_part(node) : leader;
    if (follows) parts[leader].followers.push_back(part);
    parts.at(part).nodes.push_back(index);
    // What waits for a part should not wait for work that joins it later.
    for (const PlanNode::Need& need : node.needs) {
      if (placed_[need.node].part != part) is_closed_[placed_[need.node].leader] = true;
    }
    if (node.may_change) first_open_ = parts.size();
    if (node.seats.empty()) {
      Causes::Set with_own = *causes;
      const std::size_t own = causes_.fresh();
      with_own.insert(with_own.end(), {own, own + 1});
      causes = causes_.intern(std::move(with_own));
    }
    placed_[index] = {part, leader, causes};
  }

  std::vector<PlanPart> parts;

 private:
  struct Placed {
    std::size_t part = 0;
    std::size_t leader = 0;               ///< The first part of its batch, or else its own.
    const Causes::Set* causes = nullptr;  ///< Of what needs it.
  };

  const Causes::Set* causes_of(const PlanNode& node) {
    Causes::Set set;
    for (const auto& [earlier, reads_result] : node.needs) {
      for (const std::size_t cause : *placed_[earlier].causes) {
        if (reads_result || cause % 2 == 0) set.push_back(cause);
      }
    }
    for (const Seat& seat : node.seats) {
      if (seat.stream) set.push_back(causes_.of(seat.stream));
    }
    return causes_.intern(std::move(set));
  }

  /// The part that it is fused into, or that it follows in a batch; or else a new one.
  std::size_t leader_for(const PlanNode& node, const Causes::Set* causes) {
    constexpr std::size_t max_tries = 16;
    std::size_t first = first_open_;
    for (const PlanNode::Need& need : node.needs) first = std::max(first, placed_[need.node].part);
    if (!node.seats.empty() || node.kin != 0) {
      std::vector<std::size_t>& alike = alike_[{node.context, node.kin, causes}];
      for (std::size_t tries = 1; tries <= std::min(alike.size(), max_tries); ++tries) {
        const std::size_t part = alike[alike.size() - tries];
        if (part >= first && !is_closed_[part] &&
            (!node.turn_before || placed_[*node.turn_before].leader == part) &&
            merge(parts[part].seats, node.seats))
          return part;
      }
      if (!node.turn_before) alike.push_back(parts.size());
    }
    return add_part(node);
  }

  std::size_t add_part(const PlanNode& node) {
    parts.push_back({.nodes = {}, .seats = node.seats});
    is_closed_.push_back(false);
    return parts.size() - 1;
  }

  const std::span<const PlanNode> nodes_;
  std::vector<Placed> placed_;
  Causes causes_;
  std::map<std::tuple<const void*, std::size_t, const Causes::Set*>, std::vector<std::size_t>>
      alike_;
  std::vector<bool> is_closed_;
  std::size_t first_open_ = 0;
};

// The calls up to a part's end are a prefix of all if their count is one more than the highest.
void find_pivots(std::span<const PlanNode> nodes, std::vector<PlanPart>& parts) {
  std::size_t count = 0;
  std::size_t end = 0;
  for (PlanPart& part : parts) {
    const bool follows_prefix = count == end;
    for (const std::size_t node : part.nodes) {
      count += nodes[node].calls.size();
      end = std::max(end, nodes[node].calls.back() + 1);
    }
    part.is_pivot = part.seats.empty() && follows_prefix && count == end;
  }
}

}  // namespace

std::optional<std::vector<PlanPart>> lay_out(std::span<const PlanNode> nodes) {
  const std::vector<std::size_t> order = sorted(nodes);
  std::vector<std::size_t> turns;
  std::ranges::copy_if(order, std::back_inserter(turns),
                       [&](std::size_t node) { return nodes[node].takes_turn; });
  if (order.size() < nodes.size() || !std::ranges::is_sorted(turns)) return {};
  Layout layout(nodes);
  for (const std::size_t node : order) layout.place(node);
  find_pivots(nodes, layout.parts);
  return std::move(layout.parts);
}

}  // namespace peerlane::runtime
