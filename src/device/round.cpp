#include "device/round.hpp"

#include <algorithm>

#include "device/copier.hpp"

namespace peerlane::device {
namespace {

/// Enough to fill NVLink or the bus.
constexpr std::uint32_t link_blocks = 32;

void write_scattered(kernels::StepOrder& order, const Move& move) {
  std::array<Address, 2> places{};
  std::array<kernels::Copy, 2> uploads{};
  for (std::size_t i = 0; i < 2; ++i) {
    const StepTable* const table = move.tables[i].get();
    if (table == nullptr) continue;
    places[i] = address_of((table->on_device ? table->on_device : table->pinned).get());
    if (table->on_device && !table->is_uploaded)
      uploads[i] = {places[i], address_of(table->pinned.get()), table->bytes};
  }
  order.scatter({move.to, places[0]}, {move.from, places[1]}, move.claim, uploads);
}

}  // namespace

bool Round::has_room_for(const Move& move) const noexcept {
  if (empty()) return true;
  const Move& first = moves_.front();
  return lists(first) && lists(move) && runs_ + runs_of(move) <= kernels::StepOrder::max_runs &&
         bytes_ < max_bytes && move.claim.activity == first.claim.activity &&
         move.crosses_link == first.crosses_link;
}

bool Round::is_last_for(std::uint64_t waiter) const noexcept {
  return std::ranges::any_of(moves_, [&](const Move& each) { return each.last_for == waiter; });
}

void Round::add(Move&& move) {
  runs_ += runs_of(move);
  bytes_ += move.to.size();
  moves_.push_back(std::move(move));
}

std::uint32_t Round::write(kernels::StepOrder& order, std::uint64_t tag, std::uint32_t max_blocks,
                           unsigned worker) {
  const Move& first = moves_.front();
  entries_.resize(moves_.size());
  order.begin(first.claim.activity != 0 ? first.claim.activity + worker * sizeof tag : 0,
              first.crosses_link ? std::min(max_blocks, link_blocks) : max_blocks);
  for (auto entry = entries_.begin(); const Move& move : moves_) {
    Extent& items = entry++->items;
    items.begin = order.count();
    if (!lists(move)) {
      write_scattered(order, move);
    } else if (move.to.pattern || move.from.pattern) {
      boost::container::static_vector<kernels::Copy, Plan::few_runs> runs;
      list_copies(move.to, move.from, runs);
      for (const kernels::Copy& run : runs) order.add(run, move.claim);
    } else {
      order.add({move.to.range.begin, move.from.range.begin, move.to.size()}, move.claim);
    }
    items.end = order.count();
  }
  return order.seal(tag);
}

bool Round::strike_abandoned(kernels::StepOrder& order) {
  bool has_struck = false;
  for (auto entry = entries_.begin(); const Move& move : moves_) {
    auto& [items, is_struck] = *entry++;
    if (is_struck || !move.is_over()) continue;
    for (auto item = items.begin; item < items.end; ++item)
      order.strike(static_cast<std::uint32_t>(item));
    has_struck = is_struck = true;
  }
  return has_struck;
}

void Round::note_uploads() const {
  for (const Move& move : moves_) {
    for (const auto& table : move.tables) {
      if (table && !lists(move)) table->is_uploaded = true;
    }
  }
}

std::vector<Move> Round::take_struck() {
  std::vector<Move> struck;
  if (std::ranges::none_of(entries_, &Entry::is_struck)) return struck;
  std::vector<Move> rest;
  for (auto entry = entries_.begin(); Move & move : moves_)
    (entry++->is_struck ? struck : rest).push_back(std::move(move));
  moves_ = std::move(rest);
  std::erase_if(entries_, std::mem_fn(&Entry::is_struck));
  return struck;
}

std::vector<Move> Round::take_all() { return std::exchange(*this, {}).moves_; }

}  // namespace peerlane::device
