#include "transfer/matcher.hpp"

#include <algorithm>
#include <iterator>
#include <vector>

namespace peerlane::transfer {

void raise_ambiguous(std::size_t device) {
  raise(Errc::invalid_argument,
        "device {} has an unpaired send of this id, so a receive could mean either; give each "
        "sender its own id",
        device);
}

void raise_out_of_turns(std::uint64_t limit) {
  raise(Errc::resource_limit,
        "halves that failed unpaired have filled all {} records of turns; call forget(id), with "
        "the peer if any, for ids that will not be used again, or raise limits.failed_turns",
        limit);
}

Matcher::~Matcher() { forget_all(); }

bool Matcher::is_awaited(const Half& half) const {
  const auto line = lines_.find(half.id);
  return line != lines_.end() && line->second.side != half.side;
}

bool Matcher::has_any_line(const Ids& ids) const {
  if (ids.size() < lines_.size())
    return std::ranges::any_of(ids, [&](std::uint64_t id) { return has_line(id); });
  return !lines_.empty() &&
         std::ranges::any_of(lines_, [&](const auto& line) { return ids.contains(line.first); });
}

std::uint64_t Matcher::failed_turns(Side side, std::uint64_t id) const {
  const auto line = lines_.find(id);
  return line != lines_.end() && line->second.side == side ? line->second.failed : 0;
}

Matcher::Match Matcher::offer(Half& half) {
  if (account_of(half).turn_records.load(std::memory_order_relaxed) >= record_limit_ &&
      !has_line(half.id))
    raise_out_of_turns(record_limit_);
  if (const auto found = half.side == Side::send ? lines_.find(half.id) : lines_.end();
      found != lines_.end()) {
    const Line& line = found->second;
    if (line.side == Side::send && line.waiting > 0 && line.device != half.device_index)
      raise_ambiguous(line.device);
  }
  return take_turn(half);
}

Matcher::Match Matcher::take_turn(Half& half) {
  const auto [found, is_new] = lines_.try_emplace(half.id);
  if (is_new) found->second.side = half.side;
  Line& line = found->second;

  if (line.side == half.side) {
    line.turns.push_back(half);
    line.device = half.device_index;
    ++line.waiting;
    return {};
  }
  Match match = pop(line);
  if (line.turns.empty()) lines_.erase(found);
  return match;
}

Matcher::Match Matcher::pop(Line& line) {
  Match match;
  if (Turn& turn = line.turns.front(); turn.failed) {
    auto& run = static_cast<Run&>(turn);
    match.failed_turn = run.first;
    count_failed(line, -1);
    if (--run.count == 0) erase_run(line, run);
  } else {
    match.partner = &static_cast<Half&>(turn);
    line.turns.pop_front();
    --line.waiting;
  }
  return match;
}

void Matcher::withdraw(Half& half, const Failure& failure) {
  Line& line = lines_.at(half.id);
  const auto next = line.turns.erase(line.turns.iterator_to(half));
  --line.waiting;
  count_failed(line, 1);

  // At the limit a turn is still kept, though its code may then be its neighbour's.
  Account& account = account_of(half);
  const auto as_like_run = [&](Turn& turn) {
    Run* const run = turn.failed ? &static_cast<Run&>(turn) : nullptr;
    const bool like = run != nullptr && run->first->code() == failure->code();
    return like || account.turn_records >= record_limit_ ? run : nullptr;
  };
  Run* const before = next != line.turns.begin() ? as_like_run(*std::prev(next)) : nullptr;
  Run* const behind = next != line.turns.end() ? as_like_run(*next) : nullptr;
  Run* run = before != nullptr ? before : behind;
  if (run == nullptr) {
    run = new Run;
    run->failed = true;
    run->first = failure;
    run->account = account.shared_from_this();
    line.turns.insert(next, *run);
    ++account.turn_records;
  } else if (before != nullptr && behind != nullptr) {
    run->count += behind->count;
    erase_run(line, *behind);
  }
  ++run->count;
}

void Matcher::leave(Half& half) {
  Line& line = lines_.at(half.id);
  line.turns.erase(line.turns.iterator_to(half));
  --line.waiting;
  if (line.turns.empty()) lines_.erase(half.id);
}

void Matcher::move_to_front(Half& half) {
  Turns& turns = lines_.at(half.id).turns;
  turns.erase(turns.iterator_to(half));
  turns.push_front(half);
}

void Matcher::forget(std::uint64_t id) {
  const auto found = lines_.find(id);
  if (found != lines_.end() && drop_failed(found->second)) lines_.erase(found);
}

void Matcher::forget_all() {
  boost::unordered::erase_if(lines_, [this](auto& entry) { return drop_failed(entry.second); });
}

void Matcher::drain(const std::function<void(Half&, const Failure&)>& take) {
  std::vector<std::pair<Time, std::uint64_t>> calls;
  for (const auto& [id, line] : lines_) {
    for (const Turn& turn : line.turns) {
      if (!turn.failed) calls.emplace_back(static_cast<const Half&>(turn).posted, id);
    }
  }
  std::sort(calls.begin(), calls.end());

  const auto take_through_next_half = [&](std::uint64_t id, Line& line) {
    Half failed;
    failed.side = line.side;
    failed.id = id;
    while (!line.turns.empty() && line.turns.front().failed) {
      const auto account = static_cast<Run&>(line.turns.front()).account;
      failed.account = account.get();
      take(failed, pop(line).failed_turn);
    }
    if (!line.turns.empty()) take(*pop(line).partner, nullptr);
  };
  for (const auto& [posted, id] : calls) take_through_next_half(id, lines_.at(id));
  for (auto& [id, line] : lines_) take_through_next_half(id, line);
  lines_.clear();
}

bool Matcher::drop_failed(Line& line) {
  for (auto next = line.turns.begin(); line.failed > 0;) {
    if (Turn& turn = *next++; turn.failed) {
      auto& run = static_cast<Run&>(turn);
      count_failed(line, -static_cast<std::int64_t>(run.count));
      erase_run(line, run);
    }
  }
  return line.turns.empty();
}

void Matcher::count_failed(Line& line, std::int64_t change) noexcept {
  line.failed += static_cast<std::uint64_t>(change);
  (line.side == Side::send ? failed_sends_ : failed_receives_) +=
      static_cast<std::uint64_t>(change);
}

void Matcher::erase_run(Line& line, Run& run) {
  line.turns.erase(line.turns.iterator_to(run));
  --run.account->turn_records;
  delete &run;
}

}  // namespace peerlane::transfer
