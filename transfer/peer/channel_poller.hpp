#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "base/descriptor.hpp"
#include "base/spin.hpp"
#include "net/channel.hpp"

namespace peerlane::transfer {

/// One thread that watches a runtime's channels. It spins for a while after news, and then sleeps
/// on their sockets. Thread-safe.
class ChannelPoller {
 public:
  struct Served {
    bool is_open = true;          ///< Its socket.
    std::uint64_t under_way = 0;  ///< Its transfers.
  };
  /// Takes the channel's news, and if `woken`, drains its socket.
  using Serve = std::function<Served(bool woken)>;

  /// So many transfers under way are a flood.
  static constexpr std::uint64_t flood = 3;

  ChannelPoller();
  ChannelPoller(const ChannelPoller&) = delete;
  ChannelPoller& operator=(const ChannelPoller&) = delete;
  ~ChannelPoller() { stop(); }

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

}  // namespace peerlane::transfer
