#include "net/pipe.hpp"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <system_error>

#include "base/clock.hpp"
#include "base/extent.hpp"
#include "base/failure.hpp"

namespace peerlane::net {
namespace {

constexpr std::size_t usual_buffer = 64 << 10;

/// OpenSSL's own way to a socket would raise SIGPIPE in the application.
const BIO_METHOD* quiet_sockets() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* const made = BIO_meth_new(BIO_TYPE_SOURCE_SINK | BIO_get_new_index(), "peerlane");
    static constexpr auto socket_of = [](BIO* bio) {
      BIO_clear_retry_flags(bio);
      return static_cast<int>(address_of(BIO_get_data(bio)));
    };
    BIO_meth_set_write(made, [](BIO* bio, const char* bytes, int count) {
      const ssize_t moved =
          send(socket_of(bio), bytes, static_cast<std::size_t>(count), MSG_NOSIGNAL);
      if (moved < 0 && errno == EAGAIN) BIO_set_retry_write(bio);
      return static_cast<int>(moved);
    });
    BIO_meth_set_read(made, [](BIO* bio, char* bytes, int count) {
      const ssize_t moved = recv(socket_of(bio), bytes, static_cast<std::size_t>(count), 0);
      if (moved < 0 && errno == EAGAIN) BIO_set_retry_read(bio);
      return static_cast<int>(moved);
    });
    BIO_meth_set_ctrl(made,
                      [](BIO*, int what, long, void*) { return what == BIO_CTRL_FLUSH ? 1L : 0L; });
    return made;
  }();
  return method;
}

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

Pipe::Pipe(Descriptor socket, ssl_st* tls, std::string_view unread)
    : socket_(std::move(socket)), tls_(tls), buffer_(unread), end_(unread.size()) {
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  if (tls_ == nullptr) return;
  BIO* const bio = BIO_new(quiet_sockets());
  if (bio == nullptr) throw std::bad_alloc();
  BIO_set_data(bio, pointer_to(static_cast<Address>(socket_.get())));
  BIO_set_init(bio, 1);
  SSL_up_ref(tls_);
  SSL_set_bio(tls_, bio, bio);
}

Pipe::~Pipe() { SSL_free(tls_); }

std::size_t Pipe::move_some(char* bytes, std::size_t count, bool writes) {
  while (true) {
    bool waits_to_write = writes;
    if (tls_ == nullptr) {
      const ssize_t moved = writes ? send(socket_.get(), bytes, count, MSG_NOSIGNAL)
                                   : recv(socket_.get(), bytes, count, 0);
      if (moved > 0) return static_cast<std::size_t>(moved);
      if (moved == 0 || errno == EPIPE || errno == ECONNRESET) break;
      if (errno != EAGAIN) raise(Errc::peer_lost, "{}", std::generic_category().message(errno));
    } else {
      const std::lock_guard lock(tls_mutex_);
      std::size_t moved = 0;
      ERR_clear_error();
      if ((writes ? SSL_write_ex(tls_, bytes, count, &moved)
                  : SSL_read_ex(tls_, bytes, count, &moved)) == 1)
        return moved;
      const int error = SSL_get_error(tls_, 0);
      if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) break;
      waits_to_write = error == SSL_ERROR_WANT_WRITE;
    }
    await_socket(socket_.get(), waits_to_write, writes ? write_timeout : read_timeout);
  }
  raise(Errc::peer_lost, "it closed the connection");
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
      end_ += move_some(&buffer_[end_], buffer_.size() - end_, false);
    }
  }
  return std::string_view(buffer_).substr(std::exchange(begin_, begin_ + count), count);
}

void Pipe::read(std::span<std::byte> all) {
  auto* const bytes = reinterpret_cast<char*>(all.data());
  const std::size_t first =
      all.size() < usual_buffer / 4 ? all.size() : std::min(all.size(), buffered());
  for (std::size_t done = next(first).copy(bytes, first); done < all.size();)
    done += move_some(bytes + done, all.size() - done, false);
}

void Pipe::skip(std::uint64_t count) {
  while (count > 0) count -= next(std::min<std::uint64_t>(count, usual_buffer)).size();
}

void Pipe::write(std::string_view bytes) {
  while (!bytes.empty())
    bytes.remove_prefix(move_some(const_cast<char*>(bytes.data()), bytes.size(), true));
}

bool Pipe::is_congested() const noexcept {
  pollfd watched{socket_.get(), POLLOUT, 0};
  return poll(&watched, 1, 0) == 0;
}

std::uint64_t Pipe::remote_pid() const noexcept {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &other, &size) != 0) return 0;
  return static_cast<std::uint64_t>(other.pid);
}

void Pipe::shut(bool only_reading) noexcept {
  shutdown(socket_.get(), only_reading ? SHUT_RD : SHUT_RDWR);
}

}  // namespace peerlane::net
