#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/lease.hpp"
#include "base/prefetch.hpp"
#include "base/shared_memory.hpp"
#include "net/side_socket.hpp"

namespace peerlane::net {

/// A stream of bytes each way between two processes, through shared memory. It takes no system call
/// but to wake a reader that sleeps. Used by one thread at a time, but for the calls that say
/// otherwise. Nothing that the other end writes there is trusted.
class Channel {
 public:
  /// Makes the memory, and leaves it with the inviter under `token`. Null if that is out of reach.
  /// Throws `unavailable`.
  static std::unique_ptr<Channel> join(std::uint64_t invitation, std::uint64_t token);
  /// Once the other has joined. Throws `unavailable`.
  static std::unique_ptr<Channel> welcome(Invitation& invitation, std::uint64_t token);

  Channel(std::unique_ptr<SideSocket> socket, const Descriptor& file, bool invited);

  /// Returns how many bytes had room. Throws `peer_lost`, as `read` does, if the counts are absurd.
  std::size_t write(std::string_view bytes);
  /// Appends all that has come.
  void read(std::string& bytes);
  /// Gives the pages that it has written back to the system, if the other end has read them and it
  /// has written nothing since the last call.
  void shrink_if_idle() noexcept;
  SideSocket& socket() noexcept { return *socket_; }

  // Thread-safe.
  /// Whether there are bytes to read, or room again after a short write.
  [[nodiscard]] bool has_news() const noexcept;
  /// Until `wake`, news makes the socket readable. Check `has_news` after it, and before sleeping.
  void doze() noexcept;
  void wake() noexcept;

  Lease lease;  ///< On its reading.

 private:
  struct Ring;

  void nudge();

  const std::unique_ptr<SideSocket> socket_;
  const SharedMemory memory_;
  Ring& in_;
  Ring& out_;
  std::atomic<std::uint64_t> read_{0};
  std::atomic<bool> is_short_{false};
  // A thread that watches for news keeps off this line.
  alignas(cache_line) std::atomic<std::uint64_t> written_{0};
  std::uint64_t known_taken_ = 0;      ///< Of `out_`. It is looked up only when room runs short.
  std::uint64_t written_at_look_ = 0;  ///< By `shrink_if_idle`.
  std::uint64_t written_at_shrink_ = 0;
};

}  // namespace peerlane::net
