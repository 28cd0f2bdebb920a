#pragma once

#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "base/descriptor.hpp"

namespace test {

/// Stands between a caller and a listener on this machine's loopback, as a network that can fail.
class Proxy {
 public:
  /// `address` is `tcp://127.0.0.1:PORT`.
  explicit Proxy(const std::string& address);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  [[nodiscard]] std::string address() const;
  [[nodiscard]] std::size_t open_sockets();

  /// From now on, the bytes of the open sockets vanish, but for those of the first few.
  void swallow(std::size_t spared = 0);
  /// Closes the open sockets. Unless it `stays_down`, new ones pass.
  void cut(bool stays_down = false);

 private:
  struct Link {
    peerlane::Descriptor near;
    peerlane::Descriptor far;
    bool swallows = false;
  };

  void run();
  void accept_one();

  const std::uint16_t target_port_;
  peerlane::Descriptor listener_;
  std::uint16_t port_ = 0;
  std::mutex mutex_;
  std::list<Link> links_;
  bool is_down_ = false;
  bool is_ending_ = false;
  std::thread thread_;
};

}  // namespace test
