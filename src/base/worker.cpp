#include "base/worker.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/thread.hpp"

namespace peerlane {

struct Worker::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  bool stopping = false;
  bool ended = false;

  std::function<void()> next() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return stopping || !tasks.empty(); });
    ended = tasks.empty();
    if (ended) return {};
    auto task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }
};

Worker::Worker(const std::string& name)
    : queue_(std::make_shared<Queue>()), thread_(start_thread(name, [queue = queue_] {
        while (const auto task = queue->next()) run(task);
      })) {}

Worker::~Worker() {
  stop();
  if (thread_.joinable()) thread_.detach();
}

void Worker::post(std::function<void()> task) {
  std::unique_lock lock(queue_->mutex);
  if (queue_->ended) {
    lock.unlock();
    run(task);
    return;
  }
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_one();
}

void Worker::stop() {
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->stopping = true;
    queue_->changed.notify_one();
  }
  if (id_ != std::this_thread::get_id()) std::call_once(joined_, [&] { thread_.join(); });
}

void Worker::run(const std::function<void()>& task) noexcept {
  if (const Failure failure = attempt(task)) {
    log::error(fmt::format("a callback threw: {}", failure->what()));
  }
}

}  // namespace peerlane
