#include "device/step_queue.hpp"

#include <algorithm>
#include <utility>

namespace peerlane::device {
namespace {

using namespace std::chrono_literals;

/// A step costs its caller as much as several posts do. So in a flood a group waits for more, until
/// none has come for the first of these, or it has waited for the second.
constexpr auto lull = 25us;
constexpr auto max_gathering = 250us;
/// Past this, the moves of a group no longer wait for its empty seats.
constexpr auto max_group_wait = 1ms;

bool is_lacking(const StepQueue::Due& due) { return due.is_promised && !due.has_step; }

bool is_small(const StepQueue::Reservation& reservation) {
  return reservation.bytes <= max_small_bytes * reservation.seats;
}

}  // namespace

StepQueue::ReservationPtr StepQueue::reserve(const void* group, std::uint64_t bytes, bool is_flood,
                                             Time now) {
  const auto found = std::ranges::find_if(groups_, [&](const ReservationPtr& each) {
    return group != nullptr && each->group == group && each->seats < kernels::StepOrder::max_runs &&
           each->bytes + bytes <= Round::max_bytes;
  });
  ReservationPtr reservation = found != groups_.end() ? *found : nullptr;
  if (!reservation) {
    reservation = stepless_.emplace_back(std::make_shared<Reservation>());
    reservation->group = group;
    if (group != nullptr) {
      reservation->due_by = is_flood ? now + max_gathering : now;
      reservation->round = new_round();
      groups_.push_back(reservation);
    }
  }
  reservation->due_at = std::min(now + lull, reservation->due_by);
  ++reservation->seats;
  ++reservation->empty_seats;
  reservation->bytes += bytes;
  return reservation;
}

void StepQueue::fill(const ReservationPtr& reservation, Move* move, Time now) {
  --reservation->empty_seats;
  if (move != nullptr && reservation->group == nullptr) {
    reservation->is_over = true;
    return append(std::move(*move), now, true, reservation->has_step);
  }
  if (move != nullptr) {
    reservation->round.has_room_for(*move) ? reservation->round.add(std::move(*move))
                                           : append(std::move(*move), now, true, false);
  }
  if (reservation->empty_seats > 0 || now < reservation->due_at) return;
  close(*reservation, now);
  if (reservation->group != nullptr) std::erase(groups_, reservation);
}

void StepQueue::close(Reservation& reservation, Time now) {
  reservation.is_over = true;
  take_back(reservation);
  if (reservation.round.empty()) {
    spare_steps_ += reservation.has_step ? 1 : 0;
  } else {
    append({std::move(reservation.round), now, 0, true, reservation.has_step},
           is_small(reservation));
  }
}

// No thread may be able to queue a step for the moves that went ahead of their group.
void StepQueue::take_back(Reservation& group) {
  for (std::deque<Due>& line : due_) {
    for (std::size_t i = line.size(); group.group != nullptr && i-- > 0;) {
      if (line[i].ahead_of != &group) continue;
      line[i].ahead_of = nullptr;
      if (line[i].has_step) continue;
      Due due = remove(line, line.begin() + static_cast<std::ptrdiff_t>(i));
      for (Move& move : due.round.take_all())
        group.round.has_room_for(move) ? group.round.add(std::move(move))
                                       : due.round.add(std::move(move));
      if (!due.round.empty()) append(std::move(due), &line == due_.data());
    }
  }
}

Time StepQueue::close_groups(Time now) {
  Time next = never;
  std::erase_if(groups_, [&](const ReservationPtr& each) {
    if (each->empty_seats == 0 && now >= each->due_at) return close(*each, now), true;
    const Time limit = each->due_at + (each->empty_seats > 0 ? max_group_wait : 0ms);
    if (now >= limit) {
      if (!each->round.empty())
        append({std::exchange(each->round, {}), now, 0, true, false, each.get()}, is_small(*each));
    } else if (!each->round.empty() || each->empty_seats == 0) {
      next = std::min(next, limit);
    }
    return false;
  });
  return next;
}

void StepQueue::add(Move&& move, Time now, bool is_promised) {
  append(std::move(move), now, is_promised, false);
}

void StepQueue::put_back(Round round, Time now) {
  for (Move& move : round.take_all()) add(std::move(move), now);
}

void StepQueue::recycle(std::vector<Move> list) {
  list.clear();
  if (spare_lists_.size() < spare_lists_.capacity()) spare_lists_.push_back(std::move(list));
}

Round StepQueue::new_round() {
  if (spare_lists_.empty()) return {};
  Round round(std::move(spare_lists_.back()));
  spare_lists_.pop_back();
  return round;
}

void StepQueue::append(Move&& move, Time now, bool is_promised, bool has_step) {
  const bool goes_first = move.to.size() <= max_small_bytes;
  std::deque<Due>& line = due_[goes_first ? 0 : 1];
  Due due{{}, now, move.last_for};
  if (!line.empty() && line.back().round.has_room_for(move)) {
    due = remove(line, std::prev(line.end()));
    if (due.last_for == 0) due.last_for = move.last_for;
    // That has made its step a spare one.
    if (due.has_step && !has_step) --spare_steps_;
  } else {
    due.round = new_round();
  }
  due.round.add(std::move(move));
  due.is_promised |= is_promised;
  due.has_step |= has_step;
  append(std::move(due), goes_first);
}

void StepQueue::append(Due due, bool goes_first) {
  due_with_step_ += due.has_step ? 1 : 0;
  due_and_lacking_ += is_lacking(due) ? 1U : 0U;
  due_[goes_first ? 0 : 1].push_back(std::move(due));
}

StepQueue::Due StepQueue::remove(std::deque<Due>& line, const std::deque<Due>::iterator& place) {
  Due due = std::move(*place);
  line.erase(place);
  due_with_step_ -= due.has_step ? 1 : 0;
  spare_steps_ += due.has_step ? 1 : 0;
  due_and_lacking_ -= is_lacking(due) ? 1U : 0U;
  return due;
}

void StepQueue::share_out_steps() {
  for (std::deque<Due>& line : due_) {
    for (auto due = line.begin(); due != line.end() && spare_steps_ > 0 && due_and_lacking_ > 0;
         ++due) {
      if (!is_lacking(*due)) continue;
      due->has_step = true;
      ++due_with_step_;
      --due_and_lacking_;
      --spare_steps_;
    }
  }
  for (; !stepless_.empty() && (stepless_.front()->is_over || spare_steps_ > 0);
       stepless_.pop_front()) {
    if (stepless_.front()->is_over) continue;
    stepless_.front()->has_step = true;
    --spare_steps_;
  }
}

bool StepQueue::lacks_step() {
  share_out_steps();
  return spare_steps_ < 0 || due_and_lacking_ > 0 || !stepless_.empty();
}

bool StepQueue::take_spare_step() {
  share_out_steps();
  if (spare_steps_ <= (has_due() ? 1 : 0)) return false;
  --spare_steps_;
  return true;
}

std::optional<StepQueue::Due> StepQueue::take_with_step(bool is_full) {
  share_out_steps();
  const bool any_may = spare_steps_ > 0 || (is_full && due_with_step_ == 0);
  if (!any_may && due_with_step_ == 0) return {};
  std::optional<Due> due = take([&](const Due& each) { return each.has_step || any_may; });
  if (due) --spare_steps_;
  return due;
}

void StepQueue::drop(bool all, std::vector<Move>& dropped) {
  const auto sift = [&](Round& round) {
    for (Move& move : round.take_all())
      all || move.is_over() ? dropped.push_back(std::move(move)) : round.add(std::move(move));
  };
  for (const ReservationPtr& group : groups_) sift(group->round);
  for (std::deque<Due>& line : due_) {
    for (std::size_t count = line.size(); count > 0; --count) {
      Due due = remove(line, line.begin());
      sift(due.round);
      if (due.round.empty()) continue;
      spare_steps_ -= due.has_step ? 1 : 0;
      append(std::move(due), &line == due_.data());
    }
  }
}

Time StepQueue::due_since() const noexcept {
  Time since = never;
  for (const std::deque<Due>& line : due_) {
    if (!line.empty()) since = std::min(since, line.front().since);
  }
  return since;
}

}  // namespace peerlane::device
