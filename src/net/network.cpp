#include "net/network.hpp"

#include <netinet/tcp.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/host_name.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/write.hpp>
#include <cstring>
#include <list>
#include <vector>

#include "base/log.hpp"
#include "base/thread.hpp"
#include "net/crypto.hpp"
#include "net/socket_file.hpp"
#include "net/uninherited.hpp"

namespace peerlane::net {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Protocol = asio::generic::stream_protocol;
using Strand = asio::strand<asio::io_context::executor_type>;
using Plain = asio::basic_stream_socket<Protocol, Strand>;
using Tcp = asio::ip::tcp;

Failure failure_of(const error_code& error) {
  if (!error) return {};
  if (error == asio::error::eof || error == asio::ssl::error::stream_truncated)
    return make_failure(Errc::peer_lost, "it closed the connection");
  const bool refused = error.category() == asio::error::get_ssl_category();
  return make_failure(refused ? Errc::unauthorized : Errc::peer_lost, "{}{}",
                      refused ? "TLS: " : "", error.message());
}

bool is_out_of_descriptors(const error_code& error) {
  return error == boost::system::errc::too_many_files_open ||
         error == boost::system::errc::too_many_files_open_in_system;
}

std::string text_of(const error_code& error) {
  if (!is_out_of_descriptors(error)) return error.message();
  return fmt::format("this process is out of descriptors ({}); raise `ulimit -n`", error.message());
}

Failure failure_to_reach(const error_code& error) {
  return std::make_shared<const Unreachable>(
      text_of(error), error == asio::error::connection_refused ||
                          error == boost::system::errc::no_such_file_or_directory);
}

Url url_of(const Protocol::endpoint& endpoint) {
  if (endpoint.protocol().family() == AF_UNIX) return {.path = "(a process of this machine)"};
  Tcp::endpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), std::min(endpoint.size(), tcp.capacity()));
  return {.host = tcp.address().to_string(), .port = tcp.port()};
}

/// A firewall may drop a socket that is idle, as one is while this process is paused.
void keep_alive(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(IPPROTO_TCP, TCP_KEEPCNT, 6);
}

class AsioSocket final : public Socket, public std::enable_shared_from_this<AsioSocket> {
 public:
  AsioSocket(asio::io_context& io, asio::ssl::context* tls)
      : plain(asio::make_strand(io)), tls_(tls) {}

  /// Once it is connected.
  Failure open(Url remote) {
    remote_ = std::move(remote);
    own_.emplace(plain.native_handle());
    if (!remote_.is_unix()) keep_alive(plain.native_handle());
    error_code ignored;
    if (!remote_.is_unix()) plain.set_option(Tcp::no_delay(true), ignored);
    return remote_.is_unix() ? check_user(plain.native_handle()) : nullptr;
  }

  void read(std::span<char> all, Done done) override {
    asio::post(plain.get_executor(),
               [self = shared_from_this(), all, done = std::move(done)]() mutable {
                 self->fill(all, std::move(done));
               });
  }

  void write(std::string_view head, std::string_view body, Done done) override {
    asio::post(plain.get_executor(),
               [self = shared_from_this(), head, body, done = std::move(done)]() mutable {
                 const std::array buffers{asio::const_buffer(head.data(), head.size()),
                                          asio::const_buffer(body.data(), body.size())};
                 Handler handler = [self, done = std::move(done)](error_code error, std::size_t) {
                   done(failure_of(error));
                 };
                 self->with_stream([&](auto& stream) {
                   asio::async_write(stream, buffers, unlimited, std::move(handler));
                 });
               });
  }

  void secure(bool as_server, Done done) override {
    asio::post(plain.get_executor(), [self = shared_from_this(), as_server,
                                      done = std::move(done)] {
      // The handshake's first bytes may have come with the last that were read.
      const asio::const_buffer early(self->unread_.data(), self->unread_.size());
      self->unread_ = {};
      self->secure_.emplace(self->plain, *self->tls_)
          .async_handshake(
              as_server ? asio::ssl::stream_base::server : asio::ssl::stream_base::client, early,
              Handler([self, done](error_code error, std::size_t) { done(failure_of(error)); }));
    });
  }

  void close() override {
    asio::post(plain.get_executor(), [self = shared_from_this()] {
      error_code ignored;
      self->own_.reset();
      self->plain.close(ignored);
      self->unread_ = {};
    });
  }

  std::unique_ptr<Pipe> detach() override {
    own_.reset();
    return std::make_unique<Pipe>(Descriptor(plain.release()),
                                  secure_ ? secure_->native_handle() : nullptr,
                                  std::exchange(unread_, {}));
  }

  std::string binding() override {
    constexpr std::string_view label = "EXPORTER-Channel-Binding";
    std::string bytes(32, '\0');
    if (SSL_export_keying_material(secure_->native_handle(),
                                   reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(),
                                   label.data(), label.size(), nullptr, 0, 0) != 1)
      raise(Errc::unauthorized, "the TLS session cannot be bound to the secret");
    return bytes;
  }

  [[nodiscard]] std::uint64_t read_progress() const noexcept override {
    return read_progress_.load(std::memory_order_relaxed);
  }

  // Against a full window the kernel sends probes instead, ever more rarely. One may be on its way,
  // and a second follows only if that got no answer.
  std::chrono::nanoseconds unacknowledged_for() override {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (remote_.is_unix() ||
        getsockopt(plain.native_handle(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
      return {};
    const bool is_owed =
        info.tcpi_probes > 1 ||
        (info.tcpi_unacked > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv);
    return std::chrono::milliseconds(is_owed ? info.tcpi_last_ack_recv : 0);
  }

  [[nodiscard]] const Url& remote() const override { return remote_; }

  Plain plain;

 private:
  /// One type for all, which keeps Asio's templates few.
  using Handler = std::function<void(error_code, std::size_t)>;

  /// By default Asio moves 64 KiB a call.
  static std::size_t unlimited(const error_code& error, std::size_t /*done*/) {
    return error ? 0 : std::size_t{1} << 30;
  }

  template <class Use>
  void with_stream(Use use) {
    secure_ ? use(*secure_) : use(plain);
  }

  // Small reads go through a buffer, so that one system call serves many frames.
  void fill(std::span<char> rest, Done done) {
    const std::size_t taken = unread_.copy(rest.data(), rest.size());
    unread_.remove_prefix(taken);
    rest = rest.subspan(taken);
    if (rest.empty()) return done({});

    const bool direct = rest.size() >= buffer_.size();
    Handler handler = [self = shared_from_this(), rest, direct, done = std::move(done)](
                          error_code error, std::size_t count) mutable {
      self->read_progress_.fetch_add(count, std::memory_order_relaxed);
      if (error || direct) return done(failure_of(error));
      self->unread_ = {self->buffer_.data(), count};
      self->fill(rest, std::move(done));
    };
    const auto note_progress = [this](const error_code& error, std::size_t so_far) {
      if (so_far > 0) read_progress_.fetch_add(1, std::memory_order_relaxed);
      return unlimited(error, so_far);
    };
    with_stream([&](auto& stream) {
      if (direct)
        return asio::async_read(stream, asio::buffer(rest.data(), rest.size()), note_progress,
                                std::move(handler));
      stream.async_read_some(asio::buffer(buffer_), std::move(handler));
    });
  }

  std::optional<Uninherited> own_;
  asio::ssl::context* tls_;
  std::optional<asio::ssl::stream<Plain&>> secure_;
  Url remote_;
  std::array<char, 16 << 10> buffer_{};
  std::string_view unread_;
  std::atomic<std::uint64_t> read_progress_{0};
};

/// Resolves each name on a thread of its own, which nobody waits for: `getaddrinfo` may take
/// minutes, and Asio's resolver would hold up both the other names and a stop for that long.
class Resolver {
 public:
  using Found = std::function<void(error_code, std::vector<Protocol::endpoint>)>;

  explicit Resolver(asio::io_context& io) : state_(std::make_shared<State>()) { state_->io = &io; }
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  ~Resolver() {
    std::list<Found> dropped;
    const std::lock_guard lock(state_->mutex);
    state_->io = nullptr;
    dropped.swap(state_->waiting);
  }

  /// `found` runs on `io`, unless this object has ended by then. Throws as `start_thread` does.
  void resolve(const Url& url, Found found) {
    const std::lock_guard lock(state_->mutex);
    std::list<Found> one{std::move(found)};
    start_thread("pl-resolver", [state = state_, url, place = one.begin()] {
      asio::io_context unused;
      error_code error;
      std::vector<Protocol::endpoint> endpoints;
      for (const auto& entry : Tcp::resolver(unused).resolve(url.host, std::to_string(url.port),
                                                             Tcp::resolver::numeric_service, error))
        endpoints.emplace_back(entry.endpoint());
      const std::lock_guard again(state->mutex);
      if (state->io == nullptr) return;
      asio::post(*state->io,
                 [tell = std::move(*place), error, endpoints] { tell(error, endpoints); });
      state->waiting.erase(place);
    }).detach();
    state_->waiting.splice(state_->waiting.end(), one);
  }

 private:
  struct State {
    std::mutex mutex;
    asio::io_context* io = nullptr;
    std::list<Found> waiting;
  };

  const std::shared_ptr<State> state_;
};

class AsioNetwork final : public Network {
 public:
  AsioNetwork(unsigned threads, const std::optional<Tls>& tls) {
    if (tls) tls_.emplace(make_tls_context(*tls).release());
    start_reactor();
    const Failure failure = attempt([&] {
      while (threads_.size() < threads)
        threads_.push_back(start_thread("pl-network", [this] { run(); }));
    });
    if (failure && threads_.empty()) raise(failure);
  }
  ~AsioNetwork() override { AsioNetwork::stop(); }

  Url listen(const Url& url, Opened on_call) override {
    Listener& listener = listeners_.emplace_back(io_, std::move(on_call));
    auto& acceptor = listener.acceptor;
    Url bound = url;
    try {
      if (url.is_unix()) {
        acceptor.open(Protocol(AF_UNIX, 0));
        listener.file.emplace(acceptor.native_handle(), url.path);
      } else {
        const Tcp::endpoint endpoint =
            *Tcp::resolver(io_)
                 .resolve(url.host, std::to_string(url.port), Tcp::resolver::passive)
                 .begin();
        acceptor.open(endpoint.protocol());
        acceptor.set_option(asio::socket_base::reuse_address(true));
        acceptor.bind(endpoint);
        bound.port = url_of(acceptor.local_endpoint()).port;
        if (endpoint.address().is_unspecified()) bound.host = asio::ip::host_name();
      }
      listener.own.emplace(acceptor.native_handle());
      acceptor.listen();
    } catch (const boost::system::system_error& error) {
      raise(Errc::unavailable,
            "cannot listen on {}: {}; name an address of this machine, and a free port or 0",
            quote(url.text()), error.code().message());
    }
    accept(listener);
    return bound;
  }

  void dial(const Url& url, std::chrono::nanoseconds timeout, Opened done) override {
    if (url.is_unix())
      return connect(url, {asio::local::stream_protocol::endpoint(url.path)}, timeout,
                     std::move(done));
    error_code is_name;
    const asio::ip::address number = asio::ip::make_address(url.host, is_name);
    if (!is_name) return connect(url, {Tcp::endpoint(number, url.port)}, timeout, std::move(done));
    const auto found = [this, url, timeout, done](
                           error_code error, const std::vector<Protocol::endpoint>& endpoints) {
      error ? done(failure_to_reach(error), nullptr)
            : connect(url, endpoints, timeout / std::ssize(endpoints), done);
    };
    if (const Failure failure = attempt([&] { resolver_.resolve(url, found); }))
      post(
          [done, failure] { done(make_failure(Errc::peer_lost, "{}", failure->what()), nullptr); });
  }

  void post(std::function<void()> task) override { asio::post(io_, std::move(task)); }

  void after(std::chrono::nanoseconds delay, std::function<void()> task) override {
    auto timer = std::make_shared<asio::steady_timer>(io_, delay);
    timer->async_wait([timer, task = std::move(task)](error_code) { task(); });
  }

  void stop() override {
    io_.stop();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
    for (Listener& listener : listeners_) listener.close();
  }

 private:
  struct Listener {
    Listener(asio::io_context& io, Opened take) : acceptor(io), on_call(std::move(take)) {}

    void close() {
      error_code ignored;
      own.reset();
      acceptor.close(ignored);
      file.reset();
    }

    asio::basic_socket_acceptor<Protocol> acceptor;
    std::optional<Uninherited> own;
    Protocol::endpoint caller;
    std::optional<SocketFile> file;
    Opened on_call;
  };

  /// Asio would do so at some later call. It does not look whether the kernel agrees to watch its
  /// timer and its bell, without which it sleeps for good; only `errno` tells.
  void start_reactor() {
    errno = 0;
    error_code error;
    try {
      const asio::steady_timer first(io_);
      if (errno == ENOMEM || errno == ENOSPC) error.assign(errno, boost::system::system_category());
    } catch (const boost::system::system_error& thrown) {
      error = thrown.code();
    }
    if (error)
      raise(Errc::resource_limit,
            "sockets cannot be watched: {}; check `ulimit -n` and fs.epoll.max_user_watches",
            error.message());
  }

  void run() {
    while (const Failure failure = attempt([&] { io_.run(); }))
      log::error(fmt::format("on a network thread: {}", failure->what()));
  }

  std::shared_ptr<AsioSocket> make_socket() {
    return std::make_shared<AsioSocket>(io_, tls_ ? &*tls_ : nullptr);
  }

  void accept(Listener& listener) {
    auto socket = make_socket();
    const auto again = [this, &listener] { accept(listener); };
    listener.acceptor.async_accept(
        socket->plain, listener.caller, [this, &listener, socket, again](error_code error) {
          if (is_out_of_descriptors(error))
            listener.on_call(make_failure(Errc::resource_limit, "{}", text_of(error)), nullptr);
          // The call stays in its queue, so this would spin.
          if (error) return after(std::chrono::milliseconds(100), again);
          const Failure refusal = socket->open(url_of(listener.caller));
          again();
          listener.on_call(refusal, refusal ? nullptr : socket);
        });
  }

  /// Tries each in turn, for `timeout`.
  void connect(const Url& url, const std::vector<Protocol::endpoint>& endpoints,
               std::chrono::nanoseconds timeout, Opened done) {
    const auto socket = make_socket();
    asio::post(socket->plain.get_executor(), [this, socket, url, endpoints, timeout,
                                              done = std::move(done)] {
      auto timer = std::make_shared<asio::steady_timer>(socket->plain.get_executor(), timeout);
      timer->async_wait([socket](error_code cancelled) {
        if (!cancelled) socket->close();
      });
      socket->plain.async_connect(endpoints.front(), [=, this](error_code error) {
        if (timer->cancel() == 0) error = asio::error::timed_out;
        if (error && endpoints.size() > 1)
          return connect(url, std::vector(endpoints.begin() + 1, endpoints.end()), timeout, done);
        const Failure failure = error
                                    ? failure_to_reach(error)
                                    : socket->open(url.is_unix() ? url : url_of(endpoints.front()));
        done(failure, failure ? nullptr : socket);
      });
    });
  }

  std::optional<asio::ssl::context> tls_;
  asio::io_context io_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  std::list<Listener> listeners_;
  Resolver resolver_{io_};
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Network> Network::start(unsigned threads, const std::optional<Tls>& tls) {
  // An allocation that succeeds may leave the `errno` that `start_reactor` looks for, but hardly
  // twice.
  std::unique_ptr<Network> network;
  const Failure failure = attempt([&] { network = std::make_unique<AsioNetwork>(threads, tls); });
  if (failure && failure->code() != Errc::resource_limit) raise(failure);
  return network ? std::move(network) : std::make_unique<AsioNetwork>(threads, tls);
}

}  // namespace peerlane::net
