#pragma once

#include <barrier>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace peerlane::bench {

/// Blocking TCP sockets over loopback, with a thread at each end of each, between buffers that stay
/// in the cache. No GPU is involved, so it is a bound for any transport on them.
class BareSockets {
 public:
  BareSockets(std::uint64_t connections, bool uses_tls);
  BareSockets(const BareSockets&) = delete;
  BareSockets& operator=(const BareSockets&) = delete;
  ~BareSockets();

  /// Writes `bytes` so many times, and returns once the readers have said that they have them. What
  /// is below 2 MiB in all takes one connection.
  void move(std::uint64_t bytes, std::uint64_t times);

  const char* const name;

 private:
  class End;
  struct Line {
    std::unique_ptr<End> sender;
    std::unique_ptr<End> receiver;
    std::vector<std::byte> out;
  };

  static void read_batches(End& end);
  void send_share(Line& line) const;

  std::vector<Line> lines_;
  std::uint64_t share_ = 0;  ///< Of each connection; 0 ends the threads.
  std::uint64_t each_write_ = 0;
  std::barrier<> gate_;
  std::vector<std::jthread> threads_;
};

}  // namespace peerlane::bench
