#include "tools/bench/baseline_sockets.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <unistd.h>

#include <algorithm>

#include <cstdlib>
#include <system_error>

namespace peerlane::bench {
namespace {

constexpr std::uint64_t socket_chunk = 2 << 20;

int checked_call(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "the baseline's sockets");
  return result;
}

/// Each batch begins with its length, and is answered with one byte.
void read_batches(int socket) {
  std::vector<char> in(socket_chunk);
  for (std::uint64_t left = 0; recv(socket, &left, sizeof left, MSG_WAITALL) == sizeof left;) {
    while (left > 0) {
      const ssize_t count = recv(socket, in.data(), std::min(left, socket_chunk), 0);
      if (count <= 0) return;
      left -= static_cast<std::uint64_t>(count);
    }
    send(socket, "", 1, MSG_NOSIGNAL);
  }
}

}  // namespace

BareSockets::BareSockets(std::uint64_t connections)
    : lines_(connections), gate_(static_cast<std::ptrdiff_t>(connections)) {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int listener = checked_call(socket(AF_INET, SOCK_STREAM, 0));
  checked_call(bind(listener, generic, size));
  checked_call(listen(listener, 1));
  checked_call(getsockname(listener, generic, &size));
  for (Line& line : lines_) {
    line.sender = checked_call(socket(AF_INET, SOCK_STREAM, 0));
    checked_call(connect(line.sender, generic, size));
    line.receiver = checked_call(accept(listener, nullptr, nullptr));
    const int on = 1;
    for (const int end : {line.sender, line.receiver})
      checked_call(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    line.out.assign(socket_chunk, 1);
  }
  close(listener);

  for (Line& line : lines_) {
    threads_.emplace_back(read_batches, line.receiver);
    if (&line == lines_.data()) continue;
    threads_.emplace_back([this, &line] {
      for (gate_.arrive_and_wait(); share_ > 0; gate_.arrive_and_wait()) {
        send_share(line);
        gate_.arrive_and_wait();
      }
    });
  }
}

BareSockets::~BareSockets() {
  share_ = 0;
  gate_.arrive_and_wait();
  for (const Line& line : lines_) close(line.sender);
  threads_.clear();
  for (const Line& line : lines_) close(line.receiver);
}

void BareSockets::move(std::uint64_t bytes, std::uint64_t times) {
  const bool spreads = bytes * times >= socket_chunk;
  each_write_ = std::min(bytes, socket_chunk);
  share_ = spreads ? bytes * times / lines_.size() : bytes * times;
  if (spreads) gate_.arrive_and_wait();
  send_share(lines_[0]);
  if (spreads) gate_.arrive_and_wait();
}

// Loopback does not fail, and a time for less than was asked would be a lie.
void BareSockets::send_share(Line& line) const {
  if (send(line.sender, &share_, sizeof share_, MSG_MORE | MSG_NOSIGNAL) != sizeof share_)
    std::abort();
  for (std::uint64_t left = share_; left > 0;) {
    const std::uint64_t count = std::min(left, each_write_);
    const ssize_t sent = send(line.sender, line.out.data(), count, MSG_NOSIGNAL);
    if (sent <= 0) std::abort();
    left -= static_cast<std::uint64_t>(sent);
  }
  if (char answer = 0; recv(line.sender, &answer, 1, 0) != 1) std::abort();
}

}  // namespace peerlane::bench
