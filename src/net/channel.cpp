#include "net/channel.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/failure.hpp"

namespace peerlane::net {

/// One direction, as docs/protocol.md has it. The counts only grow.
struct Channel::Ring {
  static constexpr std::uint64_t room = 256 << 10;

  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> taken;
  alignas(128) std::atomic<std::uint64_t> reader_sleeps;
  alignas(128) std::atomic<std::uint64_t> writer_is_short;
  alignas(128) std::array<char, room> bytes;
};

namespace {

void require_counts(std::uint64_t ahead, std::uint64_t behind, std::uint64_t room) {
  if (ahead - behind > room)
    raise(Errc::peer_lost, "it broke the protocol with the counts {} and {} in shared memory",
          ahead, behind);
}

}  // namespace

std::unique_ptr<Channel> Channel::join(std::uint64_t invitation, std::uint64_t token) {
  std::unique_ptr<SideSocket> socket = SideSocket::join(invitation);
  if (!socket) return {};
  const Descriptor file = make_shared_file("peerlane-channel");
  grow_shared_file(file, 2 * sizeof(Ring));
  auto channel = std::make_unique<Channel>(std::move(socket), file, true);
  if (!channel->socket().send(token, {&file, 1}))
    raise(Errc::unavailable, "a descriptor cannot be passed; check `ulimit -n`");
  return channel;
}

std::unique_ptr<Channel> Channel::welcome(Invitation& invitation, std::uint64_t token) {
  while (std::unique_ptr<SideSocket> guest = invitation.next_guest()) {
    if (const std::vector<Descriptor> files = guest->take(token); !files.empty())
      return std::make_unique<Channel>(std::move(guest), files.front(), false);
  }
  raise(Errc::unavailable, "its shared memory did not arrive; check `ulimit -n`");
}

Channel::Channel(std::unique_ptr<SideSocket> socket, const Descriptor& file, bool invited)
    : socket_(std::move(socket)),
      memory_(file, 0, 2 * sizeof(Ring), SharedMemory::Access::write),
      in_(static_cast<Ring*>(pointer_to(memory_.extent().begin))[invited ? 0 : 1]),
      out_(static_cast<Ring*>(pointer_to(memory_.extent().begin))[invited ? 1 : 0]) {
  madvise(pointer_to(memory_.extent().begin), memory_.extent().size(), MADV_DONTFORK);
}

std::size_t Channel::write(std::string_view bytes) {
  const std::uint64_t start = written_.load(std::memory_order_relaxed);
  if (start + bytes.size() - known_taken_ > Ring::room) {
    out_.writer_is_short = 1;  // Before the look, so that the reader cannot miss it.
    is_short_ = true;
    known_taken_ = out_.taken;
    require_counts(start, known_taken_, Ring::room);
  }
  const std::size_t count = std::min(bytes.size(), Ring::room - (start - known_taken_));
  const std::size_t before_end =
      bytes.copy(&out_.bytes[start % Ring::room], std::min(count, Ring::room - start % Ring::room));
  bytes.copy(out_.bytes.data(), count - before_end, before_end);
  written_.store(start + count, std::memory_order_relaxed);
  if (count == bytes.size() && is_short_.load(std::memory_order_relaxed)) {
    is_short_ = false;
    out_.writer_is_short = 0;
  }
  if (count == 0) return 0;
  out_.written = start + count;
  nudge();
  return count;
}

void Channel::read(std::string& bytes) {
  const std::uint64_t start = read_.load(std::memory_order_relaxed);
  const std::uint64_t end = in_.written;
  if (end == start) return;
  require_counts(end, start, Ring::room);
  const std::size_t before_end = std::min(end - start, Ring::room - start % Ring::room);
  bytes.append(&in_.bytes[start % Ring::room], before_end)
      .append(in_.bytes.data(), end - start - before_end);
  read_.store(end, std::memory_order_relaxed);
  in_.taken = end;
  if (in_.writer_is_short != 0) nudge();
}

void Channel::shrink_if_idle() noexcept {
  const std::uint64_t written = written_.load(std::memory_order_relaxed);
  const auto page = static_cast<std::uint64_t>(getpagesize());
  if (std::exchange(written_at_look_, written) != written || written - written_at_shrink_ < page ||
      out_.taken != written)
    return;
  written_at_shrink_ = written;
  const Address begin = (address_of(out_.bytes.data()) + page - 1) / page * page;
  const Address end = address_of(out_.bytes.data() + Ring::room) / page * page;
  madvise(pointer_to(begin), end - begin, MADV_REMOVE);
}

void Channel::nudge() {
  if (out_.reader_sleeps != 0 && out_.reader_sleeps.exchange(0) != 0) socket_->send(0);
}

bool Channel::has_news() const noexcept {
  return in_.written != read_.load(std::memory_order_relaxed) ||
         (is_short_ && written_.load(std::memory_order_relaxed) - out_.taken != Ring::room);
}

void Channel::doze() noexcept { in_.reader_sleeps = 1; }
void Channel::wake() noexcept { in_.reader_sleeps = 0; }

}  // namespace peerlane::net
