#include "net/network.hpp"

#include <boost/asio/defer.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/host_name.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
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

[[noreturn]] void raise_unwatched(const error_code& error) {
  raise(Errc::resource_limit,
        "sockets cannot be watched: {}; check `ulimit -n` and fs.epoll.max_user_watches",
        error.message());
}

Url url_of(const Protocol::endpoint& endpoint) {
  if (endpoint.protocol().family() == AF_UNIX) return {.path = "(a process of this machine)"};
  Tcp::endpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), std::min(endpoint.size(), tcp.capacity()));
  return {.host = tcp.address().to_string(), .port = tcp.port()};
}

class AsioReactor final : public Reactor {
 public:
  /// Throws `resource_limit`.
  AsioReactor(asio::io_context& io, int descriptor) : executor_(io.get_executor()), watched_(io) {
    error_code error;
    watched_.assign(descriptor, error);
    if (error) raise_unwatched(error);
  }
  ~AsioReactor() override { watched_.release(); }

  void when(ByteStream::Need need, std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    if (need == ByteStream::Need::nothing) return asio::defer(executor_, std::move(task));
    // Without a descriptor, Asio ends a wait at once.
    watched_.async_wait(need == ByteStream::Need::input ? Watched::wait_read : Watched::wait_write,
                        [task = std::move(task)](error_code) { task(); });
  }

  void post(std::function<void()> task) override { asio::post(executor_, std::move(task)); }

  void stop() override {
    const std::lock_guard lock(mutex_);
    watched_.release();
  }

 private:
  using Watched = asio::posix::basic_stream_descriptor<asio::io_context::executor_type>;

  const asio::io_context::executor_type executor_;
  std::mutex mutex_;
  Watched watched_;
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
    if (tls) tls_.emplace(make_tls_context(*tls));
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
    if (error) raise_unwatched(error);
  }

  void run() {
    while (const Failure failure = attempt([&] { io_.run(); }))
      log::error(fmt::format("on a network thread: {}", failure->what()));
  }

  /// Takes a connected socket over, and gives it to `done`.
  void open(Plain& plain, Url remote, const Opened& done) {
    SocketPtr socket;
    const Failure failure = attempt([&] {
      auto stream = std::make_shared<ByteStream>(Descriptor(plain.release()));
      if (const Failure refusal = remote.is_unix() ? check_user(stream->descriptor()) : nullptr)
        raise(refusal);
      auto reactor = std::make_unique<AsioReactor>(io_, stream->descriptor());
      socket = std::make_shared<Socket>(std::move(stream), std::move(reactor), std::move(remote),
                                        tls_ ? tls_->get() : nullptr);
    });
    done(failure, std::move(socket));
  }

  void accept(Listener& listener) {
    const auto plain = std::make_shared<Plain>(asio::make_strand(io_));
    const auto again = [this, &listener] { accept(listener); };
    listener.acceptor.async_accept(
        *plain, listener.caller, [this, &listener, plain, again](error_code error) {
          if (is_out_of_descriptors(error))
            listener.on_call(make_failure(Errc::resource_limit, "{}", text_of(error)), nullptr);
          // The call stays in its queue, so this would spin.
          if (error) return after(std::chrono::milliseconds(100), again);
          open(*plain, url_of(listener.caller), [&](const Failure& failure, SocketPtr socket) {
            again();
            listener.on_call(failure, std::move(socket));
          });
        });
  }

  /// Tries each in turn, for `timeout`.
  void connect(const Url& url, const std::vector<Protocol::endpoint>& endpoints,
               std::chrono::nanoseconds timeout, Opened done) {
    const auto plain = std::make_shared<Plain>(asio::make_strand(io_));
    asio::post(plain->get_executor(), [this, plain, url, endpoints, timeout,
                                       done = std::move(done)] {
      auto timer = std::make_shared<asio::steady_timer>(plain->get_executor(), timeout);
      timer->async_wait([plain](error_code cancelled) {
        if (error_code ignored; !cancelled) plain->close(ignored);
      });
      plain->async_connect(endpoints.front(), [=, this](error_code error) {
        if (timer->cancel() == 0) error = asio::error::timed_out;
        if (error && endpoints.size() > 1)
          return connect(url, std::vector(endpoints.begin() + 1, endpoints.end()), timeout, done);
        error ? done(failure_to_reach(error), nullptr)
              : open(*plain, url.is_unix() ? url : url_of(endpoints.front()), done);
      });
    });
  }

  std::optional<TlsContext> tls_;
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
