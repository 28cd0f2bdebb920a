#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

namespace peerlane::transfer {

/// Tells a peer that is paused from a link that is cut, by what each of a connection's sockets has
/// done from one heartbeat to the next. Pure.
///
/// A paused process is silent on all sockets, while its kernel still acknowledges what it is sent.
/// Time is counted in beats, so that a process that was itself paused does not blame its peers.
class Liveness {
 public:
  /// One socket, at a beat.
  struct Sample {
    std::uint64_t read_progress = 0;
    bool is_held = false;  ///< This side is not reading it.
    /// As `Socket::unacknowledged_for`.
    std::chrono::nanoseconds unacknowledged_for{};
  };

  Liveness(std::chrono::nanoseconds beat, std::chrono::nanoseconds timeout)
      : beat_(beat), timeout_(timeout) {}

  /// At each beat, with the sockets in the order that they came. `lacks_data_sockets` says that
  /// chunks wait for a first data socket. Throws `peer_lost` if the link is cut.
  void check(std::span<const Sample> sockets, bool lacks_data_sockets);
  /// A process of the peer's name has spoken on a new socket. If these are silent, they are cut.
  void note_caller() noexcept { is_suspect_ = is_silent(); }

  /// A frame has come, so the silence is over before the next beat can tell.
  void note_frame() noexcept { silent_for_ = {}; }

  /// Whether nothing has come for the timeout.
  [[nodiscard]] bool is_silent() const noexcept { return silent_for_ > timeout_; }
  /// Whether nothing came in the last beat.
  [[nodiscard]] bool is_quiet() const noexcept { return silent_for_.count() > 0; }

 private:
  struct History {
    std::uint64_t read_progress = 0;
    std::chrono::nanoseconds stalled_for{};  ///< While others were heard.
  };

  void check_silence(std::span<const Sample> sockets);

  const std::chrono::nanoseconds beat_;
  const std::chrono::nanoseconds timeout_;
  std::vector<History> sockets_;
  std::chrono::nanoseconds silent_for_{};
  std::chrono::nanoseconds without_data_sockets_for_{};
  bool is_suspect_ = false;
  unsigned doubtful_beats_ = 0;
};

}  // namespace peerlane::transfer
