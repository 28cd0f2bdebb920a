#include "base/line_writer.hpp"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/clock.hpp"
#include "base/failure.hpp"
#include "base/thread.hpp"

namespace peerlane {
namespace {

constexpr std::size_t max_queued_bytes = 1 << 20;
constexpr std::chrono::seconds write_timeout{1};

/// True as well if a write would fail at once.
bool await_room(int descriptor, int timeout_ms) {
  pollfd watched{descriptor, POLLOUT, 0};
  return poll(&watched, 1, timeout_ms) != 0;
}

/// Unless it `waits`, it writes only what the descriptor says that it has room for.
bool write_line(int descriptor, std::string_view line, bool waits) {
  while (!line.empty() && (waits || await_room(descriptor, 0))) {
    const std::size_t bytes = waits ? line.size() : std::min<std::size_t>(line.size(), PIPE_BUF);
    if (const ssize_t count = ::write(descriptor, line.data(), bytes); count > 0) {
      line.remove_prefix(static_cast<std::size_t>(count));
    } else if (count < 0 && errno == EAGAIN && waits) {
      await_room(descriptor, -1);
    } else if (count == 0 || errno != EINTR) {
      break;
    }
  }
  return line.empty();
}

}  // namespace

struct LineWriter::Queue {
  Queue(int target, DropNotice on_drop) : descriptor(target), notice(std::move(on_drop)) {}

  void push(std::string line) {
    bytes += line.size();
    ++pushed;
    lines.push_back(std::move(line));
  }

  /// Until it is empty. It is called under the lock, with `is_draining` set.
  void drain(std::unique_lock<std::mutex>& lock, bool waits) {
    while (!lines.empty()) {
      const std::string line = std::move(lines.front());
      lines.pop_front();
      last_progress = Clock::now();
      lock.unlock();
      const bool is_written = write_line(descriptor, line, waits);
      lock.lock();
      bytes -= line.size();
      ++popped;
      dropped += is_written ? 0 : 1;
      if (lines.empty() && is_written && dropped > 0 && notice)
        push(notice(std::exchange(dropped, 0)));
      changed.notify_all();
    }
    is_draining = is_full = false;
  }

  const int descriptor;
  const DropNotice notice;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::string> lines;
  std::size_t bytes = 0;
  std::uint64_t pushed = 0;
  std::uint64_t popped = 0;
  std::uint64_t dropped = 0;
  bool is_draining = false;
  bool is_full = false;
  Time last_progress;
};

LineWriter::LineWriter(int descriptor, DropNotice notice)
    : queue_(std::make_shared<Queue>(descriptor, std::move(notice))) {}

void LineWriter::write(std::string line) const {
  Queue& queue = *queue_;
  std::unique_lock lock(queue.mutex);
  queue.is_full |= queue.is_draining && queue.bytes + line.size() > max_queued_bytes;
  if (queue.is_full) return void(++queue.dropped);
  queue.push(std::move(line));
  const std::uint64_t place = queue.pushed;

  std::thread writer;
  if (!std::exchange(queue.is_draining, true)) {
    queue.last_progress = Clock::now();
    const Failure no_thread = attempt([&] {
      writer = start_thread("pl-log", [shared = queue_] {
        std::unique_lock own(shared->mutex);
        shared->drain(own, true);
      });
    });
    if (no_thread) return queue.drain(lock, false);
  }
  // A file system that hangs claims to have room. Only the first lines wait for that.
  const Time end = queue.last_progress + write_timeout;
  while (queue.popped < place && Clock::now() < end && await_room(queue.descriptor, 0))
    queue.changed.wait_for(lock, std::chrono::milliseconds(10));
  const bool has_ended = !queue.is_draining;
  lock.unlock();
  if (writer.joinable()) has_ended ? writer.join() : writer.detach();
}

void LineWriter::flush() const {
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait_for(lock, write_timeout, [&] { return !queue_->is_draining; });
}

}  // namespace peerlane
