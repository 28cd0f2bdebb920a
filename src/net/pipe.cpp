#include "net/pipe.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "base/clock.hpp"
#include "base/failure.hpp"

namespace peerlane::net {
namespace {

using Need = ByteStream::Need;

constexpr std::size_t usual_buffer = 64 << 10;

// The time is counted in quarters, and one that has taken longer counts as no more. So a process
// that was paused, perhaps together with the other end, still gives that time to be heard.
void await_socket(int socket, bool writes, std::chrono::nanoseconds timeout) {
  using std::chrono::milliseconds;
  const auto step = std::chrono::ceil<milliseconds>(
      std::min<Clock::duration>(timeout / 4, std::chrono::hours(500)));
  const bool is_endless = timeout == std::chrono::nanoseconds::max();
  pollfd watched{socket, static_cast<short>(writes ? POLLOUT : POLLIN), 0};
  for (Clock::duration waited{}; is_endless || waited < timeout;) {
    const Time start = Clock::now();
    if (poll(&watched, 1, is_endless ? -1 : static_cast<int>(step.count())) > 0) return;
    waited += std::min<Clock::duration>(Clock::now() - start, step);
  }
  raise(Errc::peer_lost, "it has {} for {:.3g} s", writes ? "taken no bytes" : "been silent",
        seconds(timeout));
}

}  // namespace

template <class Step>
void Pipe::complete(std::chrono::nanoseconds timeout, Step step) {
  for (Need need{};; await_socket(stream_->descriptor(), need == Need::room, timeout)) {
    if (const Failure failure = attempt([&] { need = step(); }))
      raise(Errc::peer_lost, "{}", failure->what());
    if (need == Need::nothing) return;
  }
}

std::size_t Pipe::read_some(std::span<char> room) {
  std::span<char> rest = room;
  complete(read_timeout, [&] { return stream_->read(rest); });
  return room.size() - rest.size();
}

// It grows with what has come, and not with what the other end says will.
std::string_view Pipe::next(std::size_t count) {
  if (end_ - begin_ < count) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
    if (buffer_.size() != usual_buffer && std::max(count, end_) <= usual_buffer) {
      buffer_.resize(usual_buffer);
      buffer_.shrink_to_fit();
    }
    while (end_ < count) {
      if (end_ == buffer_.size()) buffer_.resize(std::min(count, 2 * end_ + usual_buffer));
      end_ += read_some(std::span(buffer_).subspan(end_));
    }
  }
  return std::string_view(buffer_).substr(std::exchange(begin_, begin_ + count), count);
}

void Pipe::read(std::span<std::byte> all) {
  auto* const bytes = reinterpret_cast<char*>(all.data());
  const std::size_t first =
      all.size() < usual_buffer / 4 ? all.size() : std::min(all.size(), buffered());
  for (std::size_t done = next(first).copy(bytes, first); done < all.size();)
    done += read_some({bytes + done, all.size() - done});
}

void Pipe::skip(std::uint64_t count) {
  while (count > 0) count -= next(std::min<std::uint64_t>(count, usual_buffer)).size();
}

void Pipe::write(std::string_view bytes) {
  std::string_view none;
  complete(write_timeout, [&] { return stream_->write(bytes, none); });
}

bool Pipe::is_congested() const noexcept {
  pollfd watched{stream_->descriptor(), POLLOUT, 0};
  return poll(&watched, 1, 0) == 0;
}

std::uint64_t Pipe::remote_pid() const noexcept {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(stream_->descriptor(), SOL_SOCKET, SO_PEERCRED, &other, &size) != 0) return 0;
  return static_cast<std::uint64_t>(other.pid);
}

void Pipe::shut(bool only_reading) noexcept {
  shutdown(stream_->descriptor(), only_reading ? SHUT_RD : SHUT_RDWR);
}

}  // namespace peerlane::net
