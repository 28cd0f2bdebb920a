#include "runtime/streaming_write.hpp"

#include "scheduler/device_state.hpp"

namespace peerlane::runtime {
namespace {

/// With the one that is being read, that is 16 MiB.
constexpr unsigned max_chunks_copying = 3;

}  // namespace

std::string StreamingWrite::describe() const { return fmt::format("write of {} bytes", bytes_); }

// It cannot be done yet: it has a chunk to copy, or has one still to come.
void StreamingWrite::drive(const device::Done& done) {
  const std::lock_guard lock(mutex_);
  on_finish_ = done;
  start_copies();
}

std::shared_ptr<const void> StreamingWrite::conclude(Time /*now*/) {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return {};
  return std::make_shared<std::deque<Chunk>>(std::exchange(waiting_, {}));
}

void StreamingWrite::add(Chunk chunk) {
  std::unique_lock lock(mutex_);
  if (is_failed) return;
  waiting_.push_back(std::move(chunk));
  if (!on_finish_) return;
  start_copies();
  room_.wait(lock, [&] { return waiting_.empty(); });
}

void StreamingWrite::end() {
  std::unique_lock lock(mutex_);
  has_ended_ = true;
  finish_if_done(lock);
}

void StreamingWrite::start_copies() {
  for (; !waiting_.empty() && copying_ < max_chunks_copying; waiting_.pop_front()) {
    ++copying_;
    const Chunk& chunk = waiting_.front();
    HostCopyOperation::stage(*this, chunk.parts, chunk.block,
                             [this, block = chunk.block](const Failure& outcome) mutable {
                               block = {};
                               copied(outcome);
                             });
  }
}

void StreamingWrite::copied(const Failure& outcome) {
  std::unique_lock lock(mutex_);
  if (!copy_failure_) copy_failure_ = outcome;
  --copying_;
  start_copies();
  room_.notify_one();
  finish_if_done(lock);
}

void StreamingWrite::finish_if_done(std::unique_lock<std::mutex>& lock) {
  if (!has_ended_ || copying_ > 0 || !on_finish_) return;
  const device::Done done = std::exchange(on_finish_, {});
  const Failure outcome = copy_failure_;
  lock.unlock();
  done(outcome);
}

}  // namespace peerlane::runtime
