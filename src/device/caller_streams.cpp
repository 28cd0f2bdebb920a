// What `Steps` puts into its callers' streams: watches and waiters.
#include <algorithm>

#include "device/steps.hpp"

namespace peerlane::device {
namespace {

using kernels::StepWords;

/// The driver takes a waiter in microseconds, unless it is blocked.
constexpr std::chrono::milliseconds first_patience{2};

}  // namespace

bool Steps::watch(peerlane::Stream stream, const Done& done) {
  bool is_idle = true;
  context_->borrow(stream, [&](backend::Stream& callers, bool) {
    if (is_idle = callers.is_idle(); is_idle) return;
    const StreamWords::Slot slot = words_.take();
    const Failure refusal =
        attempt([&] { callers.write_word(address_of(&words_[slot].ended), StepWords::gone); });
    if (refusal) words_[slot].ended = StepWords::gone;
    words_.watch(slot, refusal ? Done() : done);
    if (refusal) raise(refusal);
  });
  if (!is_idle) wake_poller();
  return !is_idle;
}

std::unique_ptr<Steps::Waiter> Steps::park(peerlane::Stream stream, std::uint64_t bytes,
                                           const std::function<void()>& flush) {
  // It may spin for a long time, so it leaves most of the GPU to others.
  const auto blocks = static_cast<std::uint32_t>(
      kernels_ ? std::clamp<std::uint64_t>(std::max<std::uint64_t>(bytes >> 17, 2), 1,
                                           std::max(kernels_->max_step_blocks() / 8, 1U))
               : 0);
  for (std::chrono::nanoseconds patience = first_patience;; patience *= 2) {
    std::unique_ptr<Waiter> waiter(new Waiter(*this, ++last_waiter_));
    if (const Failure refusal = attempt(flush)) {
      words_[waiter->slot_].ended = StepWords::gone;
      raise(refusal);
    }
    if (hold(stream, *waiter, blocks, patience)) return waiter;
  }
}

bool Steps::hold(peerlane::Stream stream, Waiter& waiter, std::uint32_t blocks,
                 std::chrono::nanoseconds patience) {
  StepWords& words = words_[waiter.slot_];
  bool is_in_use = false;
  const Failure refusal = attempt([&] {
    context_->borrow(stream, [&](backend::Stream& callers, bool runs_kernels) {
      if (!runs_kernels) blocks = 0;
      {
        const std::lock_guard lock(mutex_);
        unfinished_waiters_.push_back(&waiter);
        look_by(waiter.queued_by_ = Clock::now() + patience);
      }
      is_in_use = true;
      if (blocks > 0) callers.write_word(address_of(&words.arrived), 1);
      callers.wait_for_word(address_of(&words.go), 1);
      if (blocks == 0) return callers.write_word(address_of(&words.ended), StepWords::gone);
      kernels::StepArguments stays = arguments(waiter.slot_, lane_orders);
      stays.first_tag = waiter.tag_of(1);
      stays.first_round = stays.stays = 1;
      kernels_->step(callers, stays, blocks);
    });
  });
  // After any other refusal, the stream may yet touch the slot, which is then never used again.
  if (!is_in_use) words.ended = StepWords::gone;
  const std::lock_guard lock(mutex_);
  const bool holds = std::erase(unfinished_waiters_, &waiter) > 0;
  if (refusal) raise(refusal);
  if (holds && blocks > 0) {
    waiter.place_ = waiters_.insert(waiters_.end(), &waiter);
    waiter.blocks_ = blocks;
    dispatch(Clock::now());
  }
  return holds;
}

Time Steps::let_go_of_unfinished(Time now) {
  Time next = never;
  std::erase_if(unfinished_waiters_, [&](const Waiter* each) {
    if (now < each->queued_by_) return next = std::min(next, each->queued_by_), false;
    words_[each->slot_].go = 1;
    return true;
  });
  return next;
}

Steps::Waiter::~Waiter() {
  StepWords& words = steps_.words_[slot_];
  const std::lock_guard lock(steps_.mutex_);
  words.go = 2 * rounds_ + 1;
  if (blocks_ > 0) steps_.waiters_.erase(place_);
  --steps_.waiter_count_;
  // The words of a running round must stay as they are until it is reaped.
  if (steps_.on_waiter_ && steps_.on_waiter_->words == &words) {
    steps_.on_waiter_->left_slot = slot_;
  } else {
    steps_.words_.watch(slot_, {});
  }
}

}  // namespace peerlane::device
