#include "memory/periodic_task.hpp"

#include "base/failure.hpp"
#include "base/thread.hpp"

namespace peerlane::memory {

bool PeriodicTask::start() noexcept {
  const std::lock_guard lock(mutex_);
  is_wanted_ = true;
  if (is_running_) return true;
  if (thread_.joinable()) thread_.join();
  is_running_ = !attempt([&] { thread_ = start_thread(thread_name_, [this] { run(); }); });
  return is_running_;
}

void PeriodicTask::stop() noexcept {
  std::unique_lock lock(mutex_);
  ++stoppers_;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !is_running_; });
  --stoppers_;
  if (thread_.joinable()) thread_.join();
}

void PeriodicTask::run() {
  std::unique_lock lock(mutex_);
  while (is_wanted_ && !changed_.wait_for(lock, period_, [&] { return stoppers_ > 0; })) {
    is_wanted_ = false;
    lock.unlock();
    const bool again = task_();
    lock.lock();
    is_wanted_ |= again;
  }
  is_running_ = false;
  changed_.notify_all();
}

}  // namespace peerlane::memory
