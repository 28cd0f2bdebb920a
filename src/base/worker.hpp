#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace peerlane {

/// A thread that runs tasks in order. Thread-safe.
class Worker {
 public:
  explicit Worker(const std::string& name);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Stops. Called from a task, it leaves the thread to end by itself.
  ~Worker();

  /// The task is run and destroyed on the thread; once that has ended, here and now.
  /// What it throws is logged.
  void post(std::function<void()> task);

  /// Lets the posted tasks finish, and joins the thread unless it is called from a task.
  void stop();

  /// Runs a task as the thread would.
  static void run(const std::function<void()>& task) noexcept;

 private:
  struct Queue;

  std::shared_ptr<Queue> queue_;
  std::thread thread_;
  const std::thread::id id_ = thread_.get_id();
  std::once_flag joined_;
};

}  // namespace peerlane
