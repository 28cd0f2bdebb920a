#include "device/steps.hpp"

#include <algorithm>
#include <thread>

namespace peerlane::device {
namespace {

using namespace std::chrono_literals;
using kernels::StepOrder;
using kernels::StepWords;

/// While two rounds are with the lane, the next moves gather.
constexpr std::size_t max_on_lane = 2;
/// A round that has waited so long is left to the server, or to a waiter.
constexpr auto overdue = 100us;
/// Longer than a GPU takes to come back from another process, which a spinning waiter would starve.
constexpr auto long_overdue = 500us;
/// A caller waits so long for a copy engine, which takes about 10 us if nothing is ahead of it.
constexpr auto engine_wait = 60us;
/// A fault writes no word, so the driver is asked this often while nothing ends.
constexpr auto fault_interval = 20ms;

bool has_reached(std::uint32_t word, std::uint64_t number) {
  return static_cast<std::int32_t>(word - static_cast<std::uint32_t>(number)) >= 0;
}

Failure abandonment() { return make_failure(Errc::cancelled, "its transfer is over"); }

}  // namespace

bool Steps::Running::has_begun() const noexcept { return has_reached(words->begun, number); }

// A waiter says `gone` only after its last round, and the lane passes that number as any other.
bool Steps::Running::has_ended() const noexcept {
  const std::uint32_t ended = words->ended;
  return has_reached(ended, number) || (ended == StepWords::gone && words->arrived != 0);
}

Steps::Steps(std::shared_ptr<backend::Context> context,
             std::shared_ptr<const kernels::CopyKernels> kernels)
    : context_(std::move(context)),
      kernels_(std::move(kernels)),
      words_(*context_),
      orders_(*context_, backend::Space::pinned,
              kernels_ ? (lane_orders + 1) * sizeof(StepOrder) : 0),
      scratch_(*context_, backend::Space::device,
               kernels_ ? 2 * sizeof(StepOrder) +
                              (StreamWords::slots + 1) * kernels::StepArguments::counts_bytes
                        : 0) {
  if (!kernels_) return;
  for (std::size_t i = 0; i <= lane_orders; ++i) new (&order(i)) StepOrder;
  lane_ = context_->make_urgent_stream();
  downloads_ = context_->make_stream({});
  lane_->fill(scratch_.extent(), 0);
  lane_->fill(gone_word(), ~std::uint64_t{0});
  const backend::FencePtr zeroed = lane_->record();
  for (Failure fault; !zeroed->poll(fault);) std::this_thread::sleep_for(50us);
}

Steps::~Steps() { lane_words_.go = static_cast<std::uint32_t>(queued_); }

StepOrder& Steps::order(std::size_t index) const noexcept {
  return static_cast<StepOrder*>(pointer_to(orders_.extent().begin))[index];
}

Extent Steps::gone_word() const noexcept {
  return {scratch_.extent().end - sizeof StepWords::gone, scratch_.extent().end};
}

kernels::StepArguments Steps::arguments(StreamWords::Slot slot,
                                        std::size_t order_index) const noexcept {
  const Address scratch = scratch_.extent().begin;
  return {address_of(&words_[slot]),
          scratch + 2 * sizeof(StepOrder) + slot * kernels::StepArguments::counts_bytes,
          address_of(&order(order_index)), scratch + (slot == lane_slot_ ? 0 : sizeof(StepOrder))};
}

Steps::Seat Steps::reserve(const void* group, std::uint64_t bytes) {
  Seat seat;
  seat.steps_ = this;
  const std::lock_guard lock(mutex_);
  seat.reservation_ = queue_.reserve(group, bytes, !on_lane_.empty(), Clock::now());
  return seat;
}

Steps::Seat::~Seat() {
  if (!reservation_) return;
  const std::lock_guard lock(steps_->mutex_);
  const Time now = Clock::now();
  steps_->queue_.fill(reservation_, nullptr, now);
  steps_->dispatch(now);
}

void Steps::submit(Move&& move, Seat seat) {
  const std::lock_guard lock(mutex_);
  const Time now = Clock::now();
  has_abandoned_ |= move.is_over();
  const bool had_seat = static_cast<bool>(seat);
  had_seat ? queue_.fill(std::exchange(seat.reservation_, {}), &move, now)
           : queue_.add(std::move(move), now);
  dispatch(now);
  if (!had_seat && queue_.has_due() && lane_has_room() && !std::exchange(has_asked_, true))
    ask_server();
}

void Steps::drop_abandoned() {
  const std::lock_guard lock(mutex_);
  has_abandoned_ = true;
  dispatch(Clock::now());
}

void Steps::queue() noexcept {
  const auto wants_step = [&] {
    return !fault_ && !lane_is_full() &&
           (queue_.lacks_step() || (queue_.has_due() && lane_has_room()));
  };
  if (const std::lock_guard lock(mutex_); !wants_step() && !owes_call_) return;
  const std::lock_guard turn(queueing_);
  Lock lock(mutex_);
  try_engine(lock);
  for (dispatch(Clock::now()); wants_step(); dispatch(Clock::now())) {
    if (!queue_one(lock)) return void(dispatch(Clock::now()));
  }
}

// An engine needs no multiprocessor, and no switch where processes share the GPU. But its queue may
// hold work of the application's that waits for the peer, and only a call is sure to get a step.
void Steps::try_engine(Lock& lock) {
  if (!on_lane_.empty() || released_ < queued_ || has_waiters() || engine_is_late_ || fault_ ||
      !downloads_)
    return;
  auto due = queue_.take([](const auto& each) { return each.round.suits_engine(); });
  if (!due) return;
  owes_call_ = true;
  lock.unlock();
  Move move = std::move(due->round.take_all().front());
  const bool has_ended = copy_by_engine(move);
  move.hold_ends = {};
  if (has_ended) move.done({});
  lock.lock();
  owes_call_ = false;
  if (!has_ended) queue_.add(std::move(move), Clock::now(), true);
}

bool Steps::copy_by_engine(const Move& move) noexcept {
  StreamWords::Slot slot = 0;
  if (attempt([&] { slot = words_.take(); })) return false;
  std::atomic<std::uint32_t>& ended = words_[slot].ended;
  bool is_late = false;
  const Failure refusal = attempt([&] {
    downloads_->copy(move.to.range.begin, move.from.range, move.ends);
    downloads_->copy(address_of(&ended), gone_word(), move.ends);
    for (Spinner spinner; ended != StepWords::gone && spinner.pause() < engine_wait;) {
    }
    if (engine_is_late_ = is_late = ended != StepWords::gone; !is_late) return;
    words_.watch(slot, [this, let_go = move.hold_ends()](const Failure& /*fault*/) {
      let_go();
      engine_is_late_ = false;
    });
  });
  if (refusal) {
    const backend::FencePtr fence = downloads_->record();
    for (Failure fault; !fence->poll(fault);) std::this_thread::sleep_for(50us);
    ended = StepWords::gone;
    engine_is_late_ = is_late = false;
  }
  is_late ? wake_poller() : words_.watch(slot, {});
  return !is_late && !refusal;
}

void Steps::close() {
  const std::lock_guard turn(queueing_);
  for (const Time end = Clock::now() + 1s; engine_is_late_ && downloads_ && Clock::now() < end;)
    std::this_thread::sleep_for(100us);
  if (engine_is_late_ && downloads_) downloads_->abandon();
  downloads_.reset();
}

// A round that is due needs no wait, and only as many blocks as it keeps busy.
bool Steps::queue_one(Lock& lock) {
  const std::uint64_t number = queued_ + 1;
  std::uint32_t blocks = kernels_->max_step_blocks();
  const bool parks = released_ < queued_ || !queue_.has_due() || !lane_has_room();
  std::optional<StepOrder::Short> short_order;
  is_parking_ = parks;
  if (!parks) {
    ++queued_;
    std::optional<StepQueue::Due> due = queue_.take([](const auto&) { return true; });
    owes_call_ = due->is_promised;
    blocks = give_to_lane(std::move(due->round), Clock::now());
    short_order = on_lane_.back().order->as_short(lane_words_);
    dispatch(Clock::now());
  }
  kernels::StepArguments once = arguments(lane_slot_, number % lane_orders);
  once.first_tag = number;
  once.first_round = static_cast<std::uint32_t>(number);
  lock.unlock();
  bool is_parked = false;
  const Failure refusal = attempt([&] {
    if (parks) lane_->wait_for_word(address_of(&lane_words_.go), once.first_round);
    is_parked = parks;
    short_order ? kernels_->short_step(*lane_, *short_order) : kernels_->step(*lane_, once, blocks);
  });
  lock.lock();
  owes_call_ = false;
  if (std::exchange(is_parking_, false) && is_parked) {
    ++queued_;
    queue_.add_step();
  }
  if (!refusal) return last_refused_ = 0, true;
  if (queued_ == number) ++last_refused_;
  if (stalled_at_ == once.first_round) stalled_at_.reset();  // The lane will never come to it.
  if (released_ < number && queued_ == number) {
    duds_.insert(number);
    queue_.lose_step();
  }
  // One round fails for it, so that a driver which refuses everything is not asked for ever.
  if (!on_lane_.empty() && on_lane_.back().number == once.first_round) {
    on_lane_.back().order->strike_all();
    end(on_lane_.back().round.take_all(), refusal);
    on_lane_.pop_back();
  } else if (auto due = queue_.take([&](const auto& each) { return parks && !each.has_step; })) {
    end(due->round.take_all(), refusal);
  }
  return false;
}

// It is the only one left, so no seat has a step that this could take the place of.
bool Steps::count_unfinished() {
  if (!is_parking_ || (queue_.lacks_step() && !queue_.has_due())) return false;
  is_parking_ = false;
  owes_call_ = true;
  ++queued_;
  queue_.add_step();
  return true;
}

Failure Steps::tend() noexcept {
  bool checks = false;
  {
    const std::lock_guard lock(mutex_);
    has_asked_ = false;
    checks = std::exchange(wants_check_, false);
  }
  if (kernels_) queue();
  Failure fault = checks ? context_->fault() : nullptr;
  if (!fault) return {};
  const std::lock_guard lock(mutex_);
  fault_ = fault;
  dispatch(Clock::now());
  look_at_ = Time{};
  return fault;
}

bool Steps::lane_is_full() const noexcept {
  return has_reached(static_cast<std::uint32_t>(queued_ - last_refused_) - lane_words_.ended,
                     max_queued);
}

bool Steps::lane_has_room() const noexcept {
  return (!stalled_at_ || has_reached(lane_words_.ended, *stalled_at_)) &&
         (on_lane_.empty() ||
          (on_lane_.size() < max_on_lane &&
           !has_reached(static_cast<std::uint32_t>(released_ + 1) - on_lane_.front().number,
                        lane_orders)));
}

std::uint32_t Steps::give_to_lane(Round round, Time now) {
  StepOrder& given = order(++released_ % lane_orders);
  const std::uint32_t blocks = round.write(given, released_, kernels_->max_step_blocks(), 0);
  on_lane_.push_back(
      {std::move(round), &given, &lane_words_, static_cast<std::uint32_t>(released_), now});
  stalled_at_.reset();
  return blocks;
}

// A waiter that has once run spins until its own transfer is over, so it gets the rounds of other
// transfers only if the lane does not take them.
void Steps::give_to_waiter(Time now) {
  const auto found = std::ranges::find_if(
      waiters_, [&](const Waiter* each) { return words_[each->slot_].arrived != 0; });
  if (found == waiters_.end()) return;
  Waiter& waiter = **found;
  const bool is_stalled = stalled_at_ && !has_reached(lane_words_.ended, *stalled_at_);
  const bool ends_it = !on_lane_.empty() && on_lane_.front().round.is_last_for(waiter.id);
  std::optional<Round> round =
      take_back(is_stalled ? never : now - (ends_it ? overdue : long_overdue));
  if (!round) {
    // While the lane runs, the turn of these will come.
    std::optional<StepQueue::Due> due = queue_.take([&](const StepQueue::Due& each) {
      return each.last_for == waiter.id || is_stalled ||
             (on_lane_.empty() && now >= each.since + overdue);
    });
    if (!due) return;
    round = std::move(due->round);
  }
  StepWords& words = words_[waiter.slot_];
  round->write(order(lane_orders), waiter.tag_of(++waiter.rounds_), waiter.blocks_, 1);
  on_waiter_ = {std::move(*round), &order(lane_orders), &words, waiter.rounds_, now};
  words.go = 2 * waiter.rounds_;
}

// As with a claim: either the step sees that its order is struck, or this sees that it has begun.
std::optional<Round> Steps::take_back(Time given_by) {
  while (!on_lane_.empty() && on_lane_.front().since <= given_by && !on_lane_.front().has_begun()) {
    Running& first = on_lane_.front();
    first.order->strike_all();
    if (first.was_struck = first.has_begun(); first.was_struck) break;
    Round round = std::move(first.round);
    stalled_at_ = first.number;
    on_lane_.pop_front();
    if (!round.empty()) return round;
  }
  return {};
}

Time Steps::dispatch(Time now) {
  Time next = std::min(queue_.close_groups(now), let_go_of_unfinished(now));
  const std::uint64_t before = released_;
  while (released_ < queued_ || count_unfinished()) {
    const bool is_useless = fault_ || duds_.erase(released_ + 1) > 0;
    if (auto due =
            !is_useless && lane_has_room() ? queue_.take_with_step(lane_is_full()) : std::nullopt) {
      give_to_lane(std::move(due->round), now);
    } else if (is_useless || queue_.take_spare_step()) {
      ++released_;
    } else {
      break;
    }
  }
  if (released_ != before) lane_words_.go = static_cast<std::uint32_t>(released_);
  const bool has_work = queue_.has_due() || !on_lane_.empty();
  if (has_work && !on_waiter_ && !fault_) give_to_waiter(now);

  if (has_work)
    next = std::min(next,
                    now + (queue_.has_due() || !waiters_.empty() ? overdue / 10 : fault_interval));
  if (on_waiter_ || has_abandoned_ || !ended_.empty() || (fault_ && has_work)) next = {};
  look_by(next);
  return next;
}

// The poller spins on that line. It puts the time off itself, when it looks.
void Steps::look_by(Time time) {
  if (time < look_at_.load() && look_at_.exchange(time) == never) wake_poller();
}

void Steps::end(std::vector<Move> moves, const Failure& failure) {
  if (!moves.empty()) ended_.emplace_back(std::move(moves), failure);
}

bool Steps::reap(Running& running, Time now) {
  const bool has_ended = running.has_ended();
  if (!has_ended && !fault_) {
    if (has_abandoned_ && running.round.strike_abandoned(*running.order) && !running.has_begun())
      end(running.round.take_struck(), abandonment());
    return false;
  }
  if (!has_ended) running.order->end_activity();
  running.order->strike_all();
  if (std::vector<Move> struck = running.round.take_struck(); !struck.empty())
    end(std::move(struck), abandonment());
  if (running.was_struck) {
    queue_.put_back(std::move(running.round), now);
  } else {
    if (has_ended) running.round.note_uploads();
    end(running.round.take_all(), has_ended ? nullptr : fault_);
  }
  if (running.left_slot) words_.watch(*running.left_slot, {});
  return true;
}

void Steps::look(Time now) {
  std::erase_if(on_lane_, [&](Running& each) { return reap(each, now); });
  if (on_waiter_ && reap(*on_waiter_, now)) on_waiter_.reset();
  if (std::exchange(has_abandoned_, false) || fault_) {
    std::vector<Move> dropped;
    queue_.drop(fault_ != nullptr, dropped);
    end(std::move(dropped), fault_ ? fault_ : abandonment());
  }
  for (auto& [moves, failure] : reported_) queue_.recycle(std::move(moves));
  reported_.clear();
  reported_.swap(ended_);
  look_at_ = dispatch(now);
  const bool is_stranded = queue_.has_due() && lane_has_room() &&
                           (!reported_.empty() || now >= queue_.due_since() + overdue / 2);
  wants_check_ |= now >= check_at_;
  if (now >= check_at_) check_at_ = now + fault_interval;
  if ((is_stranded || wants_check_) && !std::exchange(has_asked_, true)) ask_server();
}

bool Steps::poll(Time now) {
  if (!is_busy()) return check_at_ = never, false;
  if (check_at_ == never) check_at_ = now + fault_interval;
  // The callers keep the lock in their cache until there is news.
  if (const std::uint32_t ended = lane_words_.ended;
      std::exchange(last_seen_, ended) != ended || now >= std::min(look_at_.load(), check_at_)) {
    const std::lock_guard lock(mutex_);
    look(now);
    known_fault_ = fault_;
  }
  bool has_news = false;
  // The emptied lists stay until the next look, which has the lock to recycle them.
  for (auto& [moves, failure] : reported_) {
    has_news |= !moves.empty();
    for (const Move& move : moves) move.done(failure);
    moves.clear();
  }
  if (!words_.poll(known_fault_) && !has_news) return false;
  check_at_ = never;
  return true;
}

}  // namespace peerlane::device
