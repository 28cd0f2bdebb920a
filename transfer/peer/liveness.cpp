#include "transfer/peer/liveness.hpp"

#include <algorithm>

#include "base/clock.hpp"
#include "base/failure.hpp"

namespace peerlane::transfer {

void Liveness::check(std::span<const Sample> sockets, bool lacks_data_sockets) {
  sockets_.resize(sockets.size());
  if (std::ranges::equal(sockets, sockets_, {}, &Sample::read_progress, &History::read_progress))
    return check_silence(sockets);

  silent_for_ = {};
  is_suspect_ = false;
  doubtful_beats_ = 0;
  // It runs, and so sends something on each socket at each beat.
  without_data_sockets_for_ =
      lacks_data_sockets ? without_data_sockets_for_ + beat_ : std::chrono::nanoseconds{};
  bool has_stalled = without_data_sockets_for_ > timeout_;
  for (std::size_t i = 0; i < sockets.size(); ++i) {
    History& history = sockets_[i];
    const bool is_well = sockets[i].is_held || sockets[i].read_progress != history.read_progress;
    history = {sockets[i].read_progress,
               is_well ? std::chrono::nanoseconds{} : history.stalled_for + beat_};
    has_stalled |= history.stalled_for > timeout_;
  }
  if (has_stalled)
    raise(Errc::peer_lost,
          "it runs, but one of its sockets has carried nothing for {:.3g} s, which is "
          "`.peer_timeout`; check the path's MTU and its firewalls",
          seconds(timeout_));
}

void Liveness::check_silence(std::span<const Sample> sockets) {
  if (sockets.front().is_held) return;
  silent_for_ += beat_;
  // A kernel may put an acknowledgement off for half a second.
  const auto overdue = std::max<std::chrono::nanoseconds>(timeout_, std::chrono::seconds(1));
  const bool is_unanswered = std::ranges::any_of(
      sockets, [&](const Sample& socket) { return socket.unacknowledged_for > overdue; });
  // One beat may fall between a send and its acknowledgement, or just as the peer wakes.
  doubtful_beats_ = is_unanswered || is_suspect_ ? doubtful_beats_ + 1 : 0;
  if (doubtful_beats_ < 2 || !is_silent()) return;
  raise(Errc::peer_lost, "it has been silent for `.peer_timeout`, {:.3g} s, and {}",
        seconds(timeout_),
        is_unanswered ? "its machine does not answer" : "yet speaks on a new socket");
}

}  // namespace peerlane::transfer
