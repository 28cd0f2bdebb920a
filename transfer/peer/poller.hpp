#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/descriptor.hpp"
#include "base/spin.hpp"
#include "device/copier.hpp"
#include "net/channel.hpp"

namespace peerlane::transfer {

/// One thread that watches all the shared memory that a runtime waits on: its channels, and the
/// words of its GPUs' steps. It never calls the driver. It spins for a while after news, and then
/// sleeps on the channels' sockets. Thread-safe.
///
/// It spins only on the *warm* channels: those in use, and the last few that were. The others doze,
/// and so cost nothing until their sockets ring.
class Poller {
 public:
  struct Served {
    bool is_open = true;          ///< Its socket.
    std::uint64_t under_way = 0;  ///< Its transfers.
  };
  /// Takes the channel's news, and if `woken`, drains its socket.
  using Serve = std::function<Served(bool woken)>;

  /// So many transfers under way are a flood.
  static constexpr std::uint64_t flood = 3;

  explicit Poller(std::span<const device::Site> sites);
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() { stop(); }

  /// Before a channel is added, or steps are used. Throws `resource_limit`.
  void start();
  void stop();

  /// `serve` keeps the channel alive, and may still be called just after `remove`. Throws
  /// `resource_limit`.
  void add(net::Channel& channel, Serve serve);
  void remove(const net::Channel& channel);
  /// For a caller that is in a flood or waits, under no lock: takes the ends of steps in the
  /// thread's place, which leaves them to it for `span`.
  void stand_in(Time now, std::chrono::microseconds span = Lease::usual_span);
  /// That caller will not come again soon.
  void take_back() noexcept { lease_.end(); }
  /// Whether this thread is taking the ends of steps.
  static bool is_in_round() noexcept;
  /// For one that is: runs `task` once it has taken all that it has found.
  void after_round(std::function<void()> task) { deferred_.push_back(std::move(task)); }
  /// After reading a channel's socket, which may have taken the packet that was to wake it.
  void warm_up(const net::Channel& channel);

 private:
  struct Entry {
    net::Channel* channel = nullptr;
    Serve serve;
    bool is_warm = false;
    std::uint64_t last_news = 0;  ///< As `sweeps_` was.
  };

  void watch(int descriptor, const net::Channel* channel);
  void ring_bell();
  /// Runs it on the thread.
  void change(std::function<void()> apply);
  void run();
  /// False if there was no news.
  bool poll_steps(Time now);
  /// False if it woke only to look at the words.
  bool sleep(std::chrono::nanoseconds waited);
  /// Serves the channels whose sockets have rung. False if none has, nor the bell.
  bool answer_sockets();
  void note_news(Entry& entry);
  /// Lets those doze that have been quiet for long, but for a few.
  void sweep();

  std::vector<std::shared_ptr<device::Steps>> steps_;
  alignas(cache_line) Lease lease_;
  alignas(cache_line) SpinMutex round_;
  std::vector<std::function<void()>> deferred_;  ///< Guarded by `round_`.
  alignas(cache_line) std::once_flag started_;
  Descriptor bell_;
  Descriptor epoll_;  ///< Of the bell and the channels' sockets.
  SpinMutex mutex_;
  std::vector<std::function<void()>> changes_;
  std::atomic<bool> changed_{false};
  std::atomic<bool> is_asleep_{false};

  // The thread's.
  alignas(cache_line) std::map<const net::Channel*, Entry> entries_;
  std::vector<Entry*> warm_;
  std::uint64_t sweeps_ = 0;
  Time next_sweep_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace peerlane::transfer
