#include "tests/peers/proxy.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "tests/support/checks.hpp"

namespace test {
namespace {

sockaddr_in on_loopback(std::uint16_t port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

/// False once `from` has closed.
bool pass_on(int from, int to, bool swallows) {
  static thread_local std::array<char, 1 << 16> bytes;
  const ssize_t count = recv(from, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return true;
  return count > 0 && (swallows || send(to, bytes.data(), static_cast<std::size_t>(count),
                                        MSG_NOSIGNAL) == count);
}

}  // namespace

Proxy::Proxy(const std::string& address)
    : target_port_(static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)))),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  sockaddr_in own = on_loopback(0);
  socklen_t size = sizeof own;
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  REQUIRE((bind(listener_.get(), generic, size) == 0 && listen(listener_.get(), 64) == 0 &&
           getsockname(listener_.get(), generic, &size) == 0));
  port_ = ntohs(own.sin_port);
  thread_ = std::thread([this] { run(); });
}

Proxy::~Proxy() {
  std::unique_lock lock(mutex_);
  is_ending_ = true;
  lock.unlock();
  thread_.join();
}

std::string Proxy::address() const { return "tcp://127.0.0.1:" + std::to_string(port_); }

std::size_t Proxy::open_sockets() {
  const std::lock_guard lock(mutex_);
  return links_.size();
}

void Proxy::swallow(std::size_t spared) {
  const std::lock_guard lock(mutex_);
  for (std::size_t index = 0; Link & link : links_) link.swallows = index++ >= spared;
}

void Proxy::cut(bool stays_down) {
  const std::lock_guard lock(mutex_);
  links_.clear();
  is_down_ = stays_down;
}

void Proxy::accept_one() {
  Link link{pl::Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)), {}};
  if (!link.near || is_down_) return;
  link.far = pl::Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in target = on_loopback(target_port_);
  if (connect(link.far.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) != 0)
    return;
  const int on = 1;
  for (const int each : {link.near.get(), link.far.get()})
    setsockopt(each, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  links_.push_back(std::move(link));
}

void Proxy::run() {
  for (std::vector<pollfd> watched;; poll(watched.data(), watched.size(), 5)) {
    const std::lock_guard lock(mutex_);
    if (is_ending_) return;
    accept_one();
    links_.remove_if([](const Link& link) {
      return !pass_on(link.near.get(), link.far.get(), link.swallows) ||
             !pass_on(link.far.get(), link.near.get(), link.swallows);
    });
    watched = {{listener_.get(), POLLIN, 0}};
    for (const Link& link : links_) {
      watched.push_back({link.near.get(), POLLIN, 0});
      watched.push_back({link.far.get(), POLLIN, 0});
    }
  }
}

}  // namespace test
