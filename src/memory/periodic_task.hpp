#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace peerlane::memory {

/// Runs a task at intervals, on a thread that exists only while the task has work. Thread-safe.
class PeriodicTask {
 public:
  /// `task` throws nothing, and returns whether it wants to run again.
  PeriodicTask(const char* thread_name, std::chrono::nanoseconds period, std::function<bool()> task)
      : thread_name_(thread_name), period_(period), task_(std::move(task)) {}
  PeriodicTask(const PeriodicTask&) = delete;
  PeriodicTask& operator=(const PeriodicTask&) = delete;
  ~PeriodicTask() { stop(); }

  /// Has the task run within a period. It never waits for the task. False if no thread starts.
  bool start() noexcept;
  /// Cancels the next run, and joins the thread. Not from the task.
  void stop() noexcept;

 private:
  void run();

  const char* const thread_name_;
  const std::chrono::nanoseconds period_;
  const std::function<bool()> task_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_wanted_ = false;
  bool is_running_ = false;
  int stoppers_ = 0;
  std::thread thread_;
};

}  // namespace peerlane::memory
