#include "scheduler/cycle.hpp"

#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <string>
#include <vector>

namespace peerlane::scheduler {
namespace {

/// A breadth-first search among held operations, one operation at a time.
class Search {
 public:
  enum class Direction { earlier, later };

  Search(Operation& start, Operation& goal, Direction direction)
      : goal_(goal), direction_(direction) {
    expand(start);
  }

  [[nodiscard]] bool found() const { return trail_.contains(&goal_); }
  [[nodiscard]] bool exhausted() const { return !found() && next_ == reached_.size(); }

  void step() {
    if (!found() && !exhausted()) expand(*reached_[next_++]);
  }

  void set_ranks(std::uint64_t rank) const {
    for (Operation* each : reached_) each->rank = rank;
  }

  /// From the goal back to, but without, `start`.
  [[nodiscard]] std::vector<const Operation*> path(const Operation& start) const {
    std::vector<const Operation*> steps;
    for (Operation* at = &goal_; at != &start; at = trail_.at(at)) steps.push_back(at);
    return steps;
  }

 private:
  void expand(Operation& from) {
    if (direction_ == Direction::earlier) {
      from.for_each_edge([&](const Edge& edge) { reach(edge.earlier, from); });
    } else {
      for (const Edge& edge : from.followers) reach(edge.later, from);
    }
    reach(from.partner, from);
  }

  void reach(Operation* next, Operation& from) {
    if (next == nullptr || next->stage_reached != Stage::held) return;
    if (direction_ == Direction::earlier && next->rank < goal_.rank) return;
    if (trail_.emplace(next, &from).second) reached_.push_back(next);
  }

  Operation& goal_;
  Direction direction_;
  boost::unordered_flat_map<Operation*, Operation*> trail_;
  std::vector<Operation*> reached_;
  std::size_t next_ = 0;
};

Failure describe_cycle(const Operation& newest, const std::vector<const Operation*>& path) {
  constexpr std::size_t shown = 6;  // At each end.
  std::string text = newest.full_name();
  for (std::size_t left = path.size(); left-- > 0;) {
    if (left < shown || path.size() - left <= shown) {
      text += " -> " + path[left]->full_name();
    } else if (left == shown) {
      text += fmt::format(" -> ({} more)", path.size() - 2 * shown);
    }
  }
  return make_failure(Errc::invalid_argument,
                      "the pair would wait for itself, in the cycle {}; sends are not buffered, so "
                      "reorder the calls, or receive into other bytes",
                      text);
}

}  // namespace

Failure order_pair(Operation& newest, Operation& partner) {
  if (partner.followers.empty()) {
    partner.rank = newest.rank;
    return {};
  }
  Search behind(newest, partner, Search::Direction::earlier);
  std::optional<Search> ahead;
  for (; !behind.exhausted(); behind.step(), ahead->step()) {
    if (behind.found()) return describe_cycle(newest, behind.path(newest));
    if (!ahead) ahead.emplace(partner, newest, Search::Direction::later);
    if (ahead->exhausted()) {
      ahead->set_ranks(partner.rank = newest.rank);
      return {};
    }
  }
  behind.set_ranks(newest.rank = partner.rank);
  return {};
}

}  // namespace peerlane::scheduler
