#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "base/failure.hpp"
#include "net/address.hpp"
#include "net/pipe.hpp"

namespace peerlane::net {

/// What the kernel holds for a TCP socket and has not sent yet, at most.
inline constexpr int max_unsent_bytes = 256 << 10;

using Done = std::function<void(const Failure&)>;

/// What a network does for one socket. Each task runs on one of its threads, never inside the call.
class Reactor {
 public:
  Reactor() = default;
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  virtual ~Reactor() = default;

  /// Runs it once the socket has that, or after `stop`. If it needs nothing, that is once the
  /// network's task on this thread has ended, which saves waking another.
  virtual void when(ByteStream::Need need, std::function<void()> task) = 0;
  /// Runs it at once, beside this thread.
  virtual void post(std::function<void()> task) = 0;
  /// Lets go of the descriptor.
  virtual void stop() = 0;
};

/// A stream of bytes, with one read and one write under way at most. Their memory stays until
/// `done`. It is thread-safe, and each callback runs as a task of its `Reactor`.
class Socket : public std::enable_shared_from_this<Socket> {
 public:
  /// The bytes last for the call.
  using Taken = std::function<void(const Failure&, std::string_view bytes)>;

  /// `tls` may be null.
  Socket(std::shared_ptr<ByteStream> stream, std::unique_ptr<Reactor> reactor, Url remote,
         ssl_ctx_st* tls);

  void read(std::span<char> all, Done done);
  /// Reads whatever comes next. It holds no memory while it waits.
  void read_some(Taken taken);
  void write(std::string_view head, std::string_view body, Done done);
  /// The same. From a task of the network, it begins once that has ended, and wakes no other
  /// thread.
  void write_next(std::string_view bytes, Done done);
  /// The same, begun on this thread, which saves the time to wake another. True if all has left,
  /// and then there is no callback.
  bool write_now(std::string_view bytes, const std::function<Done()>& make_done);
  /// Starts TLS.
  void secure(bool as_server, Done done);
  /// Fails what is under way, and all that follows.
  void close() { release(); }

  /// With nothing under way: hands the connection over, and is closed.
  std::unique_ptr<Pipe> detach();

  /// Once secure: bytes that only the two ends of this TLS session know.
  [[nodiscard]] std::string binding() { return stream()->binding(); }
  /// It grows while bytes arrive, also within one long read.
  [[nodiscard]] std::uint64_t read_progress() const noexcept {
    return read_progress_.load(std::memory_order_relaxed);
  }
  /// If the other machine owes an acknowledgement, the time since its last one; else 0. That
  /// machine's kernel sends them even while the process is paused.
  [[nodiscard]] std::chrono::nanoseconds unacknowledged_for();
  /// Of a Unix socket that was accepted, it names no real path.
  [[nodiscard]] const Url& remote() const { return remote_; }

 private:
  using Need = ByteStream::Need;

  /// Throws once it is closed. A call that is under way keeps the descriptor open by it.
  std::shared_ptr<ByteStream> stream();
  std::shared_ptr<ByteStream> release();
  /// A task that repeats `step(stream)`, each time that it can go on, until that needs nothing.
  template <class Step>
  std::function<void()> repeating(Step step, Done done);
  std::function<void()> writing(std::string_view head, std::string_view body, Done done);
  void take_some(Taken taken);

  std::mutex mutex_;
  std::shared_ptr<ByteStream> stream_;
  const std::unique_ptr<Reactor> reactor_;
  const Url remote_;
  ssl_ctx_st* const tls_;
  std::atomic<std::uint64_t> read_progress_{0};
  std::atomic<bool> expects_more_{false};  ///< The last `read_some` has found a lot.
};

using SocketPtr = std::shared_ptr<Socket>;

}  // namespace peerlane::net
