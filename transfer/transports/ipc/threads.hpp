#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "base/descriptor.hpp"
#include "base/spin.hpp"
#include "base/worker.hpp"
#include "net/channel.hpp"

namespace peerlane::transfer {

/// One thread that watches a runtime's channels. It spins for a while after news, and then sleeps
/// on their sockets. Thread-safe.
class Poller {
 public:
  struct Served {
    bool is_open = true;          ///< Its socket.
    std::uint64_t under_way = 0;  ///< The runtime's transfers.
  };
  /// Takes the channel's news, and if `woken`, drains its socket.
  using Serve = std::function<Served(bool woken)>;

  /// So many transfers under way are a flood.
  static constexpr std::uint64_t flood = 3;

  Poller();
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() { stop(); }

  void stop();

  /// `serve` keeps the channel alive, and may still be called just after `remove`.
  void add(net::Channel& channel, Serve serve);
  void remove(const net::Channel& channel);
  /// After reading a channel's socket, which may have taken the packet that was to wake it.
  void wake();

 private:
  struct Entry {
    net::Channel* channel = nullptr;
    Serve serve;
    bool is_open = true;
  };

  template <class Change>
  void change(Change apply);
  void run();
  void sleep(std::vector<Entry>& entries);

  Descriptor bell_;
  SpinMutex mutex_;
  std::vector<Entry> entries_;
  bool stopping_ = false;
  std::atomic<bool> changed_{false};
  std::thread thread_;
};

/// The threads of the `ipc` route.
struct IpcThreads {
  /// The same object, but its end comes on a thread that may wait for running kernels.
  template <class T>
  std::shared_ptr<T> with_late_end(std::shared_ptr<T> object) {
    T* const plain = object.get();
    return {plain, [this, object = std::move(object)](T*) mutable {
              unmapper.post([ended = std::move(object)] {});
            }};
  }

  /// Of all peers' segments, those that are mapped or on their way.
  std::atomic<std::uint64_t> mappings{0};
  Worker unmapper{"pl-ipc-unmap"};
  /// Exports, maps and probes, which are too slow for the hub's mutex or for a server.
  Worker mapper{"pl-ipc-map"};
  Poller poller;
};

}  // namespace peerlane::transfer
