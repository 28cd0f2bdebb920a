#include "tools/bench/baseline_sockets.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <system_error>

#include "base/descriptor.hpp"
#include "net/crypto.hpp"
#include "net/socket.hpp"

namespace peerlane::bench {
namespace {

constexpr std::uint64_t socket_chunk = 2 << 20;

int checked_call(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "the baseline's sockets");
  return result;
}

// Loopback does not fail, and a time for less than was asked would be a lie.
void require(bool worked) {
  if (!worked) std::abort();
}

}  // namespace

/// One end of a connection. The first write or read makes the handshake of TLS.
class BareSockets::End {
 public:
  End(Descriptor socket, SSL_CTX* tls, bool is_server) : socket_(std::move(socket)) {
    const int on = 1;
    checked_call(setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    checked_call(setsockopt(socket_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &net::max_unsent_bytes,
                            sizeof net::max_unsent_bytes));
    if (tls == nullptr) return;
    // Without a buffer, each record of 16 KiB would take a system call.
    BIO* const buffer = BIO_new(BIO_f_buffer());
    tls_.reset(SSL_new(tls));
    require(tls_ && BIO_set_buffer_size(buffer, 128 << 10) == 1);
    BIO_push(buffer, BIO_new_socket(socket_.get(), BIO_NOCLOSE));
    SSL_set_bio(tls_.get(), buffer, buffer);
    is_server ? SSL_set_accept_state(tls_.get()) : SSL_set_connect_state(tls_.get());
  }

  /// With `has_more`, the bytes may wait for the next.
  void write(std::span<const std::byte> bytes, bool has_more) {
    if (std::size_t count = 0; tls_) {
      return require(SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &count) == 1 &&
                     (has_more || BIO_flush(SSL_get_wbio(tls_.get())) == 1));
    }
    // Only the length of a batch is held back: the others go as an application's writes would.
    const int flags = has_more && bytes.size() <= sizeof(std::uint64_t) ? MSG_MORE : 0;
    while (!bytes.empty()) {
      const ssize_t sent = send(socket_.get(), bytes.data(), bytes.size(), flags | MSG_NOSIGNAL);
      require(sent > 0);
      bytes = bytes.subspan(static_cast<std::size_t>(sent));
    }
  }

  /// Reads at least one byte.
  std::size_t read_some(std::span<std::byte> room) {
    if (std::size_t count = 0; tls_) {
      require(SSL_read_ex(tls_.get(), room.data(), room.size(), &count) == 1);
      return count;
    }
    const ssize_t count = recv(socket_.get(), room.data(), room.size(), 0);
    require(count > 0);
    return static_cast<std::size_t>(count);
  }

 private:
  const Descriptor socket_;
  std::unique_ptr<SSL, void (*)(SSL*)> tls_{nullptr, SSL_free};
};

// Each batch begins with its length, and is answered with one byte.
void BareSockets::read_batches(End& end) {
  std::vector<std::byte> in(socket_chunk);
  while (true) {
    std::uint64_t left = 0;
    for (std::span<std::byte> rest = std::as_writable_bytes(std::span(&left, 1)); !rest.empty();)
      rest = rest.subspan(end.read_some(rest));
    if (left == 0) return;
    while (left > 0) left -= end.read_some(std::span(in).first(std::min(left, socket_chunk)));
    end.write(std::span(in).first(1), false);
  }
}

BareSockets::BareSockets(std::uint64_t connections, bool uses_tls)
    : name(uses_tls ? "bare loopback TLS" : "bare loopback sockets"),
      lines_(connections),
      gate_(static_cast<std::ptrdiff_t>(connections)) {
  const net::TlsContext tls =
      uses_tls ? net::make_tls_context({}) : net::TlsContext(nullptr, SSL_CTX_free);
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int listener = checked_call(socket(AF_INET, SOCK_STREAM, 0));
  checked_call(bind(listener, generic, size));
  checked_call(listen(listener, 1));
  checked_call(getsockname(listener, generic, &size));
  for (Line& line : lines_) {
    Descriptor caller(checked_call(socket(AF_INET, SOCK_STREAM, 0)));
    checked_call(connect(caller.get(), generic, size));
    line.sender = std::make_unique<End>(std::move(caller), tls.get(), false);
    line.receiver = std::make_unique<End>(
        Descriptor(checked_call(accept(listener, nullptr, nullptr))), tls.get(), true);
    line.out.assign(socket_chunk, std::byte{1});
  }
  close(listener);

  for (Line& line : lines_) {
    threads_.emplace_back(read_batches, std::ref(*line.receiver));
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
  // A batch of no bytes ends its reader.
  for (const Line& line : lines_) line.sender->write(std::as_bytes(std::span(&share_, 1)), false);
  threads_.clear();
}

void BareSockets::move(std::uint64_t bytes, std::uint64_t times) {
  const bool spreads = bytes * times >= socket_chunk;
  each_write_ = std::min(bytes, socket_chunk);
  share_ = spreads ? bytes * times / lines_.size() : bytes * times;
  if (spreads) gate_.arrive_and_wait();
  send_share(lines_[0]);
  if (spreads) gate_.arrive_and_wait();
}

void BareSockets::send_share(Line& line) const {
  line.sender->write(std::as_bytes(std::span(&share_, 1)), true);
  for (std::uint64_t left = share_; left > 0;) {
    const std::uint64_t count = std::min(left, each_write_);
    left -= count;
    line.sender->write(std::span(line.out).first(count), left > 0);
  }
  std::byte answer{};
  line.sender->read_some({&answer, 1});
}

}  // namespace peerlane::bench
