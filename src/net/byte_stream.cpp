#include "net/byte_stream.hpp"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <system_error>

#include "base/extent.hpp"
#include "net/crypto.hpp"

namespace peerlane::net {
namespace {

/// In each direction, so that one system call moves several records.
constexpr long tls_buffer_bytes = 128 << 10;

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

Failure closure() { return make_failure(Errc::peer_lost, "it closed the connection"); }

/// After a system call that has failed. Throws unless it would have blocked.
void check_errno() {
  if (errno == EPIPE || errno == ECONNRESET) raise(closure());
  if (errno != EAGAIN) raise(Errc::peer_lost, "{}", std::generic_category().message(errno));
}

}  // namespace

ByteStream::ByteStream(Descriptor socket) : socket_(std::move(socket)), tls_(nullptr, SSL_free) {
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
}

// Closing with input unread resets the connection, and that may cost the other end the last words,
// such as this end's version.
ByteStream::~ByteStream() {
  std::array<char, 4096> unread{};
  recv(socket_.get(), unread.data(), unread.size(), 0);
}

void ByteStream::begin_tls(ssl_ctx_st& context, bool as_server) {
  using Bio = std::unique_ptr<BIO, void (*)(BIO*)>;
  Bio buffer(BIO_new(BIO_f_buffer()), BIO_vfree);
  Bio socket(BIO_new(quiet_sockets()), BIO_vfree);
  tls_.reset(SSL_new(&context));
  if (!buffer || !socket || !tls_ || BIO_set_buffer_size(buffer.get(), tls_buffer_bytes) != 1)
    throw std::bad_alloc();
  BIO_set_data(socket.get(), pointer_to(static_cast<Address>(socket_.get())));
  BIO_set_init(socket.get(), 1);
  BIO* const both = BIO_push(buffer.release(), socket.release());
  SSL_set_bio(tls_.get(), both, both);
  SSL_set_mode(tls_.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  as_server ? SSL_set_accept_state(tls_.get()) : SSL_set_connect_state(tls_.get());
}

ByteStream::Need ByteStream::need_of_tls(int result) {
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ) return Need::input;
  if (error == SSL_ERROR_WANT_WRITE) return Need::room;
  tls_failure_ = error == SSL_ERROR_SSL
                     ? make_failure(Errc::unauthorized, "TLS: {}", openssl_reason())
                     : closure();
  return Need::nothing;
}

ByteStream::Need ByteStream::handshake() {
  const std::lock_guard lock(tls_mutex_);
  ERR_clear_error();
  const int result = SSL_do_handshake(tls_.get());
  const Need need = result == 1 ? Need::nothing : need_of_tls(result);
  if (tls_failure_) raise(tls_failure_);
  return need;
}

std::string ByteStream::binding() {
  constexpr std::string_view label = "EXPORTER-Channel-Binding";
  std::string bytes(32, '\0');
  const std::lock_guard lock(tls_mutex_);
  if (SSL_export_keying_material(tls_.get(), reinterpret_cast<unsigned char*>(bytes.data()),
                                 bytes.size(), label.data(), label.size(), nullptr, 0, 0) != 1)
    raise(Errc::unauthorized, "the TLS session cannot be bound to the secret");
  return bytes;
}

ByteStream::Need ByteStream::read(std::span<char>& rest) {
  if (tls_) return read_tls(rest);
  const ssize_t count = recv(socket_.get(), rest.data(), rest.size(), 0);
  if (count == 0) raise(closure());
  if (count < 0) return check_errno(), Need::input;
  rest = rest.subspan(static_cast<std::size_t>(count));
  return Need::nothing;
}

// What came before a failure is given first.
ByteStream::Need ByteStream::read_tls(std::span<char>& rest) {
  const std::lock_guard lock(tls_mutex_);
  const std::size_t wanted = rest.size();
  Need need = Need::nothing;
  ERR_clear_error();
  while (!tls_failure_ && need == Need::nothing && !rest.empty()) {
    std::size_t count = 0;
    if (SSL_read_ex(tls_.get(), rest.data(), rest.size(), &count) != 1) need = need_of_tls(0);
    rest = rest.subspan(count);
    if (BIO_pending(SSL_get_rbio(tls_.get())) == 0) break;
  }
  if (rest.size() < wanted) return Need::nothing;
  if (tls_failure_) raise(tls_failure_);
  return need;
}

bool ByteStream::has_buffered() {
  if (!tls_) return false;
  const std::lock_guard lock(tls_mutex_);
  return tls_failure_ || SSL_pending(tls_.get()) > 0 || BIO_pending(SSL_get_rbio(tls_.get())) > 0;
}

ByteStream::Need ByteStream::write(std::string_view& head, std::string_view& body) {
  if (tls_) return write_tls(head, body);
  while (!head.empty() || !body.empty()) {
    std::array parts{iovec{const_cast<char*>(head.data()), head.size()},
                     iovec{const_cast<char*>(body.data()), body.size()}};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t count = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (count < 0) return check_errno(), Need::room;
    const std::size_t of_head = std::min(static_cast<std::size_t>(count), head.size());
    head.remove_prefix(of_head);
    body.remove_prefix(static_cast<std::size_t>(count) - of_head);
  }
  return Need::nothing;
}

// The lock is taken for each record, so that the reader has its turns. A broken pipe is not kept as
// the failure, since the reader may still have the other end's last words to take.
ByteStream::Need ByteStream::write_tls(std::string_view& head, std::string_view& body) {
  while (true) {
    const std::lock_guard lock(tls_mutex_);
    if (tls_failure_) raise(tls_failure_);
    std::string_view& rest = head.empty() ? body : head;
    BIO* const buffer = SSL_get_wbio(tls_.get());
    ERR_clear_error();
    std::size_t count = 0;
    if (rest.empty() ? BIO_flush(buffer) <= 0
                     : SSL_write_ex(tls_.get(), rest.data(), rest.size(), &count) != 1) {
      if (!BIO_should_write(buffer)) raise(closure());
      return Need::room;
    }
    if (rest.empty()) return Need::nothing;
    rest.remove_prefix(count);
  }
}

}  // namespace peerlane::net
