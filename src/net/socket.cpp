#include "net/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

namespace peerlane::net {
namespace {

/// Of `read_some`. So much stays in a core's cache from the system call until it is used.
constexpr std::size_t max_some = 256 << 10;

/// After so much, more is likely there. Reading on at once keeps the reader's state in one cache.
constexpr std::size_t a_lot = 16 << 10;

void tune_tcp(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // What waits unsent then stays in the cache until it goes. What is in flight is not limited by
  // it.
  set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, max_unsent_bytes);
  // A firewall may drop a socket that is idle, as one is while this process is paused.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(IPPROTO_TCP, TCP_KEEPCNT, 6);
}

[[noreturn]] void raise_closed() { raise(Errc::peer_lost, "this end has closed the connection"); }

}  // namespace

Socket::Socket(std::shared_ptr<ByteStream> stream, std::unique_ptr<Reactor> reactor, Url remote,
               ssl_ctx_st* tls)
    : stream_(std::move(stream)),
      reactor_(std::move(reactor)),
      remote_(std::move(remote)),
      tls_(tls) {
  if (!remote_.is_unix()) tune_tcp(stream_->descriptor());
}

std::shared_ptr<ByteStream> Socket::stream() {
  const std::lock_guard lock(mutex_);
  if (!stream_) raise_closed();
  return stream_;
}

std::shared_ptr<ByteStream> Socket::release() {
  const std::lock_guard lock(mutex_);
  reactor_->stop();
  return std::move(stream_);
}

std::unique_ptr<Pipe> Socket::detach() {
  std::shared_ptr<ByteStream> released = release();
  if (!released) raise_closed();
  return std::make_unique<Pipe>(std::move(released));
}

template <class Step>
std::function<void()> Socket::repeating(Step step, Done done) {
  return [self = shared_from_this(), step, done = std::move(done)]() mutable {
    Need need = Need::nothing;
    const Failure failure = attempt([&] { need = step(*self->stream()); });
    need == Need::nothing ? done(failure)
                          : self->reactor_->when(need, self->repeating(step, std::move(done)));
  };
}

void Socket::read(std::span<char> all, Done done) {
  const auto fill = [this, all](ByteStream& from) mutable {
    for (; !all.empty(); read_progress_.fetch_add(1, std::memory_order_relaxed)) {
      if (const Need need = from.read(all); need != Need::nothing) return need;
    }
    return Need::nothing;
  };
  reactor_->when(Need::nothing, repeating(fill, std::move(done)));
}

void Socket::read_some(Taken taken) {
  bool must_wait = false;
  attempt([&] { must_wait = !expects_more_ && !stream()->has_buffered(); });
  reactor_->when(must_wait ? Need::input : Need::nothing,
                 [self = shared_from_this(), taken = std::move(taken)]() mutable {
                   self->take_some(std::move(taken));
                 });
}

void Socket::take_some(Taken taken) {
  thread_local const auto buffer = std::make_unique_for_overwrite<std::array<char, max_some>>();
  std::span<char> rest(*buffer);
  Need need = Need::nothing;
  const Failure failure = attempt([&] { need = stream()->read(rest); });
  if (need != Need::nothing) {
    return reactor_->when(need, [self = shared_from_this(), taken = std::move(taken)]() mutable {
      self->take_some(std::move(taken));
    });
  }
  read_progress_.fetch_add(1, std::memory_order_relaxed);
  expects_more_ = max_some - rest.size() > a_lot;
  taken(failure, {buffer->data(), max_some - rest.size()});
}

std::function<void()> Socket::writing(std::string_view head, std::string_view body, Done done) {
  return repeating([head, body](ByteStream& to) mutable { return to.write(head, body); },
                   std::move(done));
}

void Socket::write(std::string_view head, std::string_view body, Done done) {
  reactor_->post(writing(head, body, std::move(done)));
}

void Socket::write_next(std::string_view bytes, Done done) {
  reactor_->when(Need::nothing, writing(bytes, {}, std::move(done)));
}

// After a failure, the next try meets it again.
bool Socket::write_now(std::string_view bytes, const std::function<Done()>& make_done) {
  Need need = Need::room;
  std::string_view none;
  attempt([&] { need = stream()->write(bytes, none); });
  if (need != Need::nothing) write(bytes, {}, make_done());
  return need == Need::nothing;
}

void Socket::secure(bool as_server, Done done) {
  const auto shake = [this, as_server, has_begun = false](ByteStream& with) mutable {
    if (!std::exchange(has_begun, true)) with.begin_tls(*tls_, as_server);
    return with.handshake();
  };
  reactor_->when(Need::nothing, repeating(shake, std::move(done)));
}

// Against a full window the kernel sends probes instead, ever more rarely. One may be on its way,
// and a second follows only if that got no answer.
std::chrono::nanoseconds Socket::unacknowledged_for() {
  tcp_info info{};
  socklen_t size = sizeof info;
  const std::lock_guard lock(mutex_);
  if (remote_.is_unix() || !stream_ ||
      getsockopt(stream_->descriptor(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
    return {};
  const bool is_owed = info.tcpi_probes > 1 || (info.tcpi_unacked > 0 &&
                                                info.tcpi_last_data_sent < info.tcpi_last_ack_recv);
  return std::chrono::milliseconds(is_owed ? info.tcpi_last_ack_recv : 0);
}

}  // namespace peerlane::net
