#include "device/captured_half.hpp"

#include <mutex>

namespace peerlane::device {

using kernels::HalfWords;

void CapturedHalf::set_gate(std::shared_ptr<kernels::Gate> gate) {
  gate_ = std::move(gate);
  gate_->is_bound = gate_->is_released = 0;
  gate_->unused = 0;
  gate_->signal = side_ == Side::send ? 1 : 0;
}

void CapturedHalf::add_post(backend::Stream& stream) const {
  stream.write_word(address_of(&words_->phase), HalfWords::posted);
}

void CapturedHalf::add_copy(backend::Stream& stream, const kernels::CopyKernels& kernels,
                            kernels::Operand view, const kernels::GraphWords& graph) const {
  stream.write_word(address_of(&words_->phase), HalfWords::arrived);
  stream.wait_for_word(gate(), kernels::Gate::open);
  kernels.replay(stream, {.own = kernels::Side(view),
                          .bytes = view.bytes.size(),
                          .words = address_of(words_.get()),
                          .gate = gate(),
                          .graph = address_of(&graph),
                          .scratch = address_of(scratch_.get()),
                          .word = view.bytes.pattern ? kernels::word_of(view.bytes) : 16,
                          .sends = side_ == Side::send ? 1U : 0U});
}

void CapturedHalf::bind(Address stage, Address partners_gate, std::shared_ptr<const void> hold) {
  const std::lock_guard lock(mutex_);
  if (is_cut_off_) return;
  hold_ = std::move(hold);
  words_->stage = stage;
  words_->partners_gate = partners_gate;
  state_.was_bound = true;
  gate_->is_bound = 1;
}

void CapturedHalf::end(const Failure& cause) {
  const std::lock_guard lock(mutex_);
  if (state_.cause) return;
  state_.cause = cause;
  is_cut_off_ = is_cut_off_ || close_gate();
}

// The partner's last signal may come at any moment. So this closes the gate first, and then looks.
bool CapturedHalf::close_gate() {
  const auto has_bytes = [&] {
    return side_ == Side::receive && state_.was_bound && gate_->signal != 0;
  };
  if (has_bytes()) return false;
  gate_->is_bound = 0;
  if (!has_bytes()) return true;
  gate_->is_bound = 1;
  return false;
}

// The gate is read before the phase: a kernel that has cleared its signal says that it is running.
CapturedHalf::State CapturedHalf::look(Time now) {
  std::shared_ptr<const void> dropped;  // After the lock.
  const std::lock_guard lock(mutex_);
  if (state_.cause && !is_cut_off_) is_cut_off_ = close_gate();
  const bool is_closed = is_cut_off_ || gate_->is_bound == 0 || gate_->signal == 0;
  const std::uint32_t phase = words_->phase;
  const std::uint32_t replays = words_->replays;
  if (is_cut_off_ && phase < HalfWords::arrived) dropped.swap(hold_);

  // Bytes that it has left the gate open for may have been received since. The next look tells.
  const bool is_parked = is_closed && phase == HalfWords::arrived && (is_cut_off_ || !state_.cause);
  if (!is_parked || replays != state_.replays) state_.parked_since = never;
  if (is_parked) state_.parked_since = std::min(state_.parked_since, now);
  state_.replays = replays;
  state_.is_posted = phase == HalfWords::posted;
  return state_;
}

void CapturedHalf::release() {
  const std::lock_guard lock(mutex_);
  is_cut_off_ = true;
  gate_->is_released = 1;
}

void CapturedHalf::retire() {
  std::shared_ptr<const void> dropped;
  const std::lock_guard lock(mutex_);
  is_cut_off_ = true;
  dropped.swap(hold_);
}

}  // namespace peerlane::device
