#include "transfer/matcher.hpp"

#include <iterator>

namespace peerlane::transfer {

void raise_ambiguous(std::size_t device) {
  raise(Errc::invalid_argument,
        "device {} has an unpaired send of this id, so a receive could mean either; give each "
        "sender its own id",
        device);
}

Matcher::~Matcher() {
  for (auto& [id, line] : lines_) {
    line.turns.clear_and_dispose([](Turn* turn) {
      if (turn->failed) delete static_cast<Run*>(turn);
    });
  }
}

bool Matcher::is_awaited(const Half& half) const {
  const auto line = lines_.find(half.id);
  return line != lines_.end() && line->second.side != half.side;
}

Matcher::Match Matcher::offer(Half& half) {
  if (records_ >= record_limit_ && !lines_.contains(half.id)) {
    raise(Errc::resource_limit,
          "halves that failed unpaired have filled all {} records of turns; call forget(id) for "
          "ids that will not be used again, or raise limits.failed_turns",
          record_limit_);
  }
  return take_turn(half);
}

Matcher::Match Matcher::take_turn(Half& half) {
  const auto [found, is_new] = lines_.try_emplace(half.id);
  if (is_new) found->second.side = half.side;
  Line& line = found->second;

  if (line.side == half.side) {
    if (half.side == Side::send && line.waiting > 0 && line.device != half.device_index)
      raise_ambiguous(line.device);
    line.turns.push_back(half);
    line.device = half.device_index;
    ++line.waiting;
    return {};
  }

  Match match;
  if (Turn& turn = line.turns.front(); turn.failed) {
    auto& run = static_cast<Run&>(turn);
    match.failed_turn = run.first;
    --failed_turns_;
    if (--run.count == 0) erase_run(line, run);
  } else {
    match.partner = &static_cast<Half&>(turn);
    line.turns.pop_front();
    --line.waiting;
  }
  if (line.turns.empty()) lines_.erase(found);
  return match;
}

void Matcher::withdraw(Half& half, const Failure& failure) {
  Line& line = lines_.at(half.id);
  const auto next = line.turns.erase(line.turns.iterator_to(half));
  --line.waiting;
  ++failed_turns_;

  // At the limit a turn is still kept, though its code may then be its neighbour's.
  const auto as_like_run = [&](Turn& turn) {
    Run* const run = turn.failed ? &static_cast<Run&>(turn) : nullptr;
    const bool like = run != nullptr && run->first->code() == failure->code();
    return like || records_ >= record_limit_ ? run : nullptr;
  };
  Run* const before = next != line.turns.begin() ? as_like_run(*std::prev(next)) : nullptr;
  Run* const behind = next != line.turns.end() ? as_like_run(*next) : nullptr;
  Run* run = before != nullptr ? before : behind;
  if (run == nullptr) {
    run = new Run;
    run->failed = true;
    run->first = failure;
    line.turns.insert(next, *run);
    ++records_;
  } else if (before != nullptr && behind != nullptr) {
    run->count += behind->count;
    erase_run(line, *behind);
  }
  ++run->count;
}

void Matcher::forget(std::uint64_t id) {
  const auto found = lines_.find(id);
  if (found == lines_.end()) return;
  Line& line = found->second;
  for (auto next = line.turns.begin(); next != line.turns.end();) {
    if (Turn& turn = *next++; turn.failed) {
      failed_turns_ -= static_cast<Run&>(turn).count;
      erase_run(line, static_cast<Run&>(turn));
    }
  }
  if (line.turns.empty()) lines_.erase(found);
}

void Matcher::erase_run(Line& line, Run& run) {
  line.turns.erase(line.turns.iterator_to(run));
  delete &run;
  --records_;
}

}  // namespace peerlane::transfer
