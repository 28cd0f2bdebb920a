#include "net/side_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>

#include "base/failure.hpp"
#include "net/crypto.hpp"
#include "net/socket_file.hpp"

namespace peerlane::net {
namespace {

/// An honest peer has far fewer waiting.
constexpr std::size_t max_arrived = 64;

[[noreturn]] void refuse_socket() {
  raise(Errc::unavailable, "no Unix socket can be opened: {}",
        std::generic_category().message(errno));
}

Descriptor open_packet_socket() {
  Descriptor opened(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened) refuse_socket();
  return opened;
}

struct AbstractName {
  explicit AbstractName(std::uint64_t invitation) {
    const std::string name = fmt::format("peerlane-{:016x}", invitation);
    size += static_cast<socklen_t>(1 + name.copy(&address.sun_path[1], name.size()));
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size = offsetof(sockaddr_un, sun_path);
};

/// A word, and room for descriptors.
struct Packet {
  Packet() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;
  ~Packet() = default;

  std::uint64_t word = 0;
  iovec part{&word, sizeof word};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(SideSocket::max_files * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

std::unique_ptr<SideSocket> SideSocket::join(std::uint64_t invitation) {
  Descriptor socket = open_packet_socket();
  const AbstractName name(invitation);
  if (connect(socket.get(), name.get(), name.size) != 0 || check_user(socket.get())) return {};
  return std::make_unique<SideSocket>(std::move(socket));
}

bool SideSocket::send(std::uint64_t word, std::span<const Descriptor> files) {
  static_assert(sizeof(Descriptor) == sizeof(int));
  if (files.size() > max_files) return false;
  Packet packet;
  packet.word = word;
  cmsghdr* const rights = CMSG_FIRSTHDR(&packet.header);
  *rights = {CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
  std::ranges::copy(std::as_bytes(files), reinterpret_cast<std::byte*>(CMSG_DATA(rights)));
  packet.header.msg_controllen = files.empty() ? 0 : rights->cmsg_len;
  return sendmsg(socket_.get(), &packet.header, MSG_NOSIGNAL) == sizeof word;
}

bool SideSocket::drain() {
  for (std::size_t count = 0; count < 16 * max_arrived; ++count) {
    Packet packet;
    const ssize_t bytes = recvmsg(socket_.get(), &packet.header, MSG_CMSG_CLOEXEC);
    if (bytes <= 0) return bytes < 0 && errno != ECONNRESET;
    const cmsghdr* const rights = CMSG_FIRSTHDR(&packet.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
        rights->cmsg_len < CMSG_LEN(sizeof(int)))
      continue;
    std::vector<Descriptor>& files = arrived_.emplace_back(packet.word, 0).second;
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      files.emplace_back(number);
    }
    if (arrived_.size() > max_arrived) arrived_.pop_front();
  }
  return true;
}

std::vector<Descriptor> SideSocket::take(std::uint64_t word) {
  drain();
  for (auto found = arrived_.begin(); found != arrived_.end(); ++found) {
    if (found->first != word) continue;
    std::vector<Descriptor> files = std::move(found->second);
    arrived_.erase(arrived_.begin(), std::next(found));
    return files;
  }
  return {};
}

Invitation::Invitation() : number_(random_token()), socket_(open_packet_socket()) {
  const AbstractName name(number_);
  if (bind(socket_.get(), name.get(), name.size) != 0 || listen(socket_.get(), 8) != 0)
    refuse_socket();
}

std::unique_ptr<SideSocket> Invitation::next_guest() {
  while (Descriptor guest{accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    if (!check_user(guest.get())) return std::make_unique<SideSocket>(std::move(guest));
  }
  return {};
}

}  // namespace peerlane::net
