#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>

namespace peerlane::node {

/// Lets floods of launches into the runtime two at a time, in the order they came: a hundred
/// threads at its lock get less done than two. It guards nothing, so a permit that lasts is simply
/// passed over.
class LaunchThrottle {
 public:
  class Permit {
   public:
    explicit Permit(LaunchThrottle& gate) : gate_(gate), round_(gate.enter()) {}
    Permit(const Permit&) = delete;
    Permit& operator=(const Permit&) = delete;
    ~Permit() { gate_.leave(round_); }

   private:
    LaunchThrottle& gate_;
    std::uint64_t round_;
  };

 private:
  std::uint64_t enter() {
    std::condition_variable called;
    std::unique_lock lock(mutex_);
    queue_.push_back(&called);
    called.wait(lock, [&] { return queue_.front() == &called; });
    if (!called.wait_for(lock, std::chrono::milliseconds(2), [&] { return inside_ < 2; })) {
      ++round_;
      inside_ = 0;
    }
    ++inside_;
    queue_.pop_front();
    call_next();
    return round_;
  }

  void leave(std::uint64_t round) {
    const std::lock_guard lock(mutex_);
    if (round != round_) return;
    --inside_;
    call_next();
  }

  void call_next() {
    if (!queue_.empty()) queue_.front()->notify_one();
  }

  std::mutex mutex_;
  std::deque<std::condition_variable*> queue_;
  unsigned inside_ = 0;  ///< Of those that entered in this round.
  std::uint64_t round_ = 0;
};

}  // namespace peerlane::node
