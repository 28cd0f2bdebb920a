#include "runtime/cycle.hpp"

#include <boost/unordered/unordered_flat_map.hpp>
#include <string>
#include <vector>

namespace peerlane::runtime {
namespace {

/// For each operation that the search reached, the one that waits for it.
using Trail = boost::unordered_flat_map<Operation*, Operation*>;

Failure describe_cycle(Trail& trail, Operation& newest, Operation& partner) {
  std::vector<const Operation*> path;
  for (Operation* at = &partner; at != &newest; at = trail.at(at)) path.push_back(at);
  constexpr std::size_t shown = 6;  // At each end.
  std::string text = full_name(newest);
  for (std::size_t left = path.size(); left-- > 0;) {
    if (left < shown || path.size() - left <= shown) {
      text += " -> " + full_name(*path[left]);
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
  Trail trail;
  std::vector<Operation*> reached;
  const auto reach = [&](Operation* found, Operation* from) {
    if (found == nullptr || found->stage_reached != Stage::held || found->rank < partner.rank)
      return;
    if (trail.emplace(found, from).second) reached.push_back(found);
  };
  const auto expand = [&](Operation& from) {
    from.for_each_edge([&](const Edge& edge) { reach(edge.earlier, &from); });
    reach(from.partner, &from);
  };
  expand(newest);
  // NOLINTNEXTLINE(modernize-loop-convert): `expand` appends
  for (std::size_t i = 0; i < reached.size(); ++i) {
    if (reached[i] == &partner) return describe_cycle(trail, newest, partner);
    expand(*reached[i]);
  }
  for (Operation* each : reached) each->rank = partner.rank;
  newest.rank = partner.rank;
  return {};
}

}  // namespace peerlane::runtime
