#include "client/dial.hpp"

#include <future>

#include "base/clock.hpp"
#include "client/wire.hpp"
#include "net/handshake.hpp"

namespace peerlane::client {
namespace {

std::unique_ptr<net::Pipe> authenticated(const net::Url& url, const ConnectOptions& options,
                                         std::chrono::nanoseconds timeout) {
  std::unique_ptr<net::Pipe> pipe;
  std::promise<Failure> outcome;
  const auto network = net::Network::start(1, options.tls);
  network->dial(url, timeout, [&](const Failure& failure, const net::SocketPtr& socket) {
    const Failure ended = failure ? failure : attempt([&] {
      net::authenticate(
          socket, true, {options.secret, options.tls.has_value()},
          [&, socket](const Failure& refusal) {
            outcome.set_value(refusal ? refusal : attempt([&] { pipe = socket->detach(); }));
          });
    });
    if (ended) outcome.set_value(ended);
  });
  std::future<Failure> result = outcome.get_future();
  bool in_time = false;
  // In quarters, so that a pause of this process cannot use up all of the node's time.
  for (int quarter = 0; quarter < 4 && !in_time; ++quarter)
    in_time = result.wait_for(timeout / 4) == std::future_status::ready;
  network->stop();
  if (!in_time) raise(Errc::peer_lost, "no answer came within {:.3g} s", seconds(timeout));
  if (const Failure failure = result.get()) raise(failure);
  return pipe;
}

void greet(net::Pipe& pipe, std::string* status) {
  constexpr std::uint32_t longest_status = 64 << 20;
  const auto beat = std::chrono::floor<std::chrono::milliseconds>(pipe.read_timeout) / 5;
  pipe.write(Header{.type = Type::hello,
                    .flags = status != nullptr ? Header::only_status : std::uint16_t{0},
                    .first = protocol_version,
                    .second = static_cast<std::uint64_t>(beat.count())}
                 .text());
  const Header welcome = Header::of(pipe.next(sizeof welcome));
  if (welcome.type == Type::goodbye && welcome.length <= 4096 && welcome.error != 0)
    raise(static_cast<Errc>(welcome.error), "{}", printable(pipe.next(welcome.length)));
  if (welcome.type == Type::runtime_status && status != nullptr && welcome.length <= longest_status)
    return void(*status = pipe.next(welcome.length));
  if (welcome.type != Type::heartbeat)
    raise(Errc::unavailable, "it is a runtime, and not a node; reach it with add_peer()");
}

}  // namespace

std::unique_ptr<net::Pipe> dial(std::string_view url, const ConnectOptions& options,
                                std::string* status) {
  const net::Url parsed = net::Url::parse(url);
  if (!parsed.is_unix() && net::Credentials(options.secret, false).secret.empty())
    raise(Errc::invalid_argument, "{} is TCP, which needs a `.secret`; give the node's",
          quote(url));
  if (options.timeout < std::chrono::milliseconds(10) || options.name.size() > 255)
    raise(Errc::invalid_argument,
          "the timeout is {} ns and the name has {} bytes; give 10 ms or more, and 255 at most",
          options.timeout.count(), options.name.size());
  if (options.space.size() > 255)
    raise(Errc::invalid_argument, "the space's name has {} bytes; give 255 at most",
          options.space.size());
  const auto timeout =
      std::min<std::chrono::nanoseconds>(options.timeout, std::chrono::hours(1000));

  std::unique_ptr<net::Pipe> pipe;
  const Failure failure = attempt([&] {
    pipe = authenticated(parsed, options, timeout);
    pipe->read_timeout = timeout;
    greet(*pipe, status);
  });
  if (failure && failure->code() == Errc::peer_lost && status != nullptr)
    raise(Errc::unavailable,
          "no node answers at {}, nor a runtime: {}; it may have ended, or be paused", quote(url),
          failure->what());
  if (failure && failure->code() == Errc::peer_lost)
    raise(Errc::unavailable, "no node answers at {}: {}; check that `peerlane serve` runs there",
          quote(url), failure->what());
  if (failure) raise(failure->code(), "{}: {}", quote(url), failure->what());
  return pipe;
}

}  // namespace peerlane::client
