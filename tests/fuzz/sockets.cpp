// A peer's frames and a client's requests, to a real runtime over its socket.
#include "api/handles.hpp"
#include "client/codec.hpp"
#include "client/dial.hpp"
#include "client/wire.hpp"
#include "net/channel.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/peers/raw_peer.hpp"

namespace test::fuzz {
namespace {

/// A peer whose data, and whose one segment, are all `x`.
class Caller {
 public:
  static constexpr int segment_power = 20;

  Caller(const std::string& path, bool shares_memory) : raw(path) {
    pl::net::Invitation invitation;
    raw.join(shares_memory ? invitation.number() : 0);
    if (!shares_memory) return;
    channel_ = pl::net::Channel::welcome(invitation, wire::Raw::token);
    channel_->write(wire::one_host_device);
  }

  /// Takes the type, error, kind, flags, serial, first, second, the body's count, and the body.
  void send_bytes(std::uint8_t type, Numbers& in) {
    std::string frame(1, static_cast<char>(type));
    for (int i = 0; i < 3; ++i) frame += static_cast<char>(in.number());
    const std::uint64_t serial = in.number();
    std::string places = in.words(2);
    // No input could guess an exposure's id, so 1 and 2 stand for those of the two.
    if (const std::uint64_t first = pl::client::Decoder(places).next();
        (type == wire::get || type == wire::put) && first - 1 < exposures.size())
      places.replace(0, 8, wire::little(exposures.at(first - 1), 8));
    std::string body(in.byte() % 16, 'x');
    if (type == wire::give) {
      body = in.words(body.size());
      if (channel_ && serial != 0) channel_->socket().send(serial, {&segment(), 1});
    } else if (type == wire::get || type == wire::put) {
      body = in.words(body.size());
    } else if (type != wire::data) {
      for (char& each : body) each = static_cast<char>(in.byte());
    }
    frame += wire::little(body.size(), 4) + wire::little(serial, 8) + places + body;
    channel_&& type != wire::data ? void(channel_->write(frame)) : raw.send_bytes(frame);
  }

  /// Skips the runtime's frames, up to and with the next of that type.
  bool hears(std::uint8_t type, std::chrono::nanoseconds within) {
    const auto end = std::chrono::steady_clock::now() + within;
    while (std::chrono::steady_clock::now() < end) {
      if (channel_) channel_->read(unread_);
      std::string frame;
      if (!unread_.empty()) {
        frame = unread_.substr(0, 32);
        unread_.erase(0, 32 + pl::client::Header::of(frame).length);
      } else if (raw.has_news()) {
        frame = raw.receive_bytes(32);
        if (frame.size() < 32) return false;
        if (const std::size_t length = pl::client::Header::of(frame).length)
          (void)raw.receive_bytes(length);
      } else {
        std::this_thread::sleep_for(100us);
      }
      if (frame.starts_with(static_cast<char>(type))) return true;
    }
    return false;
  }

  const wire::Raw raw;
  std::array<std::uint64_t, 2> exposures{};

 private:
  static const pl::Descriptor& segment() {
    static const pl::Descriptor file = [] {
      pl::Descriptor made = pl::make_shared_file("fuzz");
      const std::string bytes(1 << segment_power, 'x');
      require(write(made.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "no memory");
      return made;
    }();
    return file;
  }

  std::unique_ptr<pl::net::Channel> channel_;
  std::string unread_;
};

/// In place of a type: most frames are valid only after one of the runtime's, whose type follows.
constexpr int await = 255;

// The first byte says whether memory is shared. The runtime receives id 1 and message 1, and sends
// a range and then a strided view. It exposes "r" to be read and "w" to be written, and looks up
// "x".
void feed_frames(std::string_view input, bool is_seed) {
  static doctest::Context context;  // For the checks of `Raw`, outside a test case.
  context.setAsDefaultForAssertsOutOfTestCases();
  context.setAssertHandler([](const doctest::AssertData& check) { require(false, check.m_expr); });
  static const pl::ScratchDirectory folder;
  static const pl::Runtime rt({.devices = {"host"},
                               .name = "a",
                               .listen = "unix:" + folder.path("a"),
                               .peer_timeout = 100s});
  const pl::Device device = rt.device(0);
  const pl::Buffer memory = upload(device, repeated(40, 7));
  Numbers in(input);
  Caller caller(folder.path("a"), in.byte() % 2 == 1);
  const std::array exposures{rt.expose("r", memory.slice(16, 8)),
                             rt.expose("w", memory.slice(24, 8), {.writable = true})};
  std::ranges::transform(exposures, caller.exposures.begin(), pl::detail::Handles::id);
  device.sync();
  const pl::Future<pl::Remote> looked_up = rt.remote("0", "x");
  const pl::Buffer fetched = upload(device, repeated(24, 7));
  std::optional<pl::Transfer> fetch;
  const pl::Transfer got = device.receive(1, memory.slice(8, 8), {.peer = "0"});
  const pl::Future<pl::Bytes> message = rt.receive_message(1, {.peer = "0"});
  const pl::Transfer sent = device.send(2, memory.slice(0, 8), {.peer = "0"});
  const pl::Transfer scattered = device.send(3, memory.strided({2}, {16}, 4), {.peer = "0"});

  for (bool is_in_step = true; !in.empty();) {
    if (!fetch && looked_up.wait_for(0s))
      pl::attempt([&] { fetch = device.get(looked_up.get().slice(0, 8), fetched.slice(8, 8)); });
    if (const std::uint8_t code = in.byte(); code != await) {
      caller.send_bytes(code < 224 ? code % 48 : code, in);
    } else if (const std::uint8_t type = in.byte(); is_in_step) {
      // Its `look_up` has come already, and this awaits the end of that.
      if (type == wire::look_up && looked_up.wait_for(is_seed ? test_timeout : 10ms)) continue;
      is_in_step = caller.hears(type, is_seed ? test_timeout : 10ms);
      require(is_in_step || !is_seed, "a seed is not answered");
    }
  }
  caller.raw.hang_up();
  require(caller.raw.is_closed_on(), "the connection stays");
  require(got.wait_for(test_timeout) && message.wait_for(test_timeout) &&
              sent.wait_for(test_timeout) && scattered.wait_for(test_timeout),
          "a future never settles");
  require(looked_up.wait_for(test_timeout), "a look-up never settles");
  if (fetch) fetch->cancel();
  require(!fetch || fetch->wait_for(test_timeout), "a get never settles");
  const bool has_fetched = fetch && !pl::attempt([&] { fetch->get(); });
  for (const pl::Exposure& each : exposures)
    require(each.withdraw().wait_for(test_timeout), "a withdrawal never settles");
  const bool has_arrived = !pl::attempt([&] { got.get(); });
  pl::attempt([&] { device.sync(); });
  require(holds(memory.ranges({0, 16, 32}, {8, 8, 8}), repeated(24, 7)) &&
              holds(fetched.ranges({0, 16}, {8, 8}), repeated(16, 7)),
          "a byte outside the destination has changed");
  require(!has_arrived || holds(memory.slice(8, 8), repeated(8, 'x')), "a wrong byte");
  require(!has_fetched || holds(fetched.slice(8, 8), repeated(8, 'x')), "a wrong byte in a get");
}

// Handles 1 and 2 are 64 bytes on each device, and 3 is an empty kernel's module on the first. Each
// request is its type less 128, a count, and so many numbers; a write then has its size.
void feed_requests(std::string_view input, bool is_seed) {
  using pl::client::encoded;
  using pl::client::Header;
  using pl::client::Type;
  static const pl::ScratchDirectory cache;
  static const LocalNode node({.runtime = {.devices = {"host", "host"},
                                           .limits = {.view_pieces = 4096, .message_bytes = 4096},
                                           .cache_dir = cache.path("")},
                               .limits = {.client_memory_bytes = mib},
                               .allow_host_kernels = true});
  static const pl::Runtime owner = node.connect();
  static const std::uint64_t exposure =
      pl::detail::Handles::id(owner.expose("x", owner.device(1).allocate(64), {.writable = true}));
  const auto pipe = pl::client::dial(node.url(), {.timeout = test_timeout});
  std::string requests;
  std::uint64_t serial = 0;
  const auto add = [&](Type type, const std::string& body, std::uint64_t bulk_bytes = 0) {
    requests.append(Header{.type = type,
                           .length = static_cast<std::uint32_t>(body.size()),
                           .serial = ++serial,
                           .first = bulk_bytes}
                        .text());
    requests.append(body).append(bulk_bytes, 'x');
  };
  const auto wait_for_the_last = [&] {
    pipe->write(std::exchange(requests, {}));
    const auto end = std::chrono::steady_clock::now() + 3 * test_timeout;
    // A read of very many repeated bytes is valid, and is not waited out.
    for (std::uint64_t taken = 0; taken < mib;) {
      const Header answer = Header::of(pipe->next(sizeof answer));
      const std::string body(pipe->next(answer.length));
      taken += answer.length;
      // `close` may come before a message has paired.
      require(!is_seed || answer.error == 0 || pl::Errc{answer.error} == pl::Errc::shutting_down,
              body.c_str());
      if (answer.type == Type::answer && answer.serial + answer.first == serial) return;
      require(answer.type != Type::goodbye, "a well-framed request ends the connection");
      require(std::chrono::steady_clock::now() < end, "a request is never answered");
    }
  };

  for (const int device : {0, 1}) add(Type::allocate, encoded(device, 64, 0, 0));
  add(Type::compile,
      encoded(0, 1, "k", "__global__ void k(char*, int, float) {}", "k.cu", 0, 0, 0, 0, 0, "", 0));
  wait_for_the_last();
  for (Numbers in(input.substr(0, 1024)); !in.empty();) {
    const auto type = static_cast<Type>(128 + in.byte() % 47);
    std::string body = in.words(in.byte() % 48);
    // No input could guess an exposure's id, so an access begins with that of another client's.
    if (type == Type::get || type == Type::put) body.insert(0, encoded("", "x", exposure));
    // The calls of a plan could be such launches, and are the bodies of other requests anyway.
    if (type == Type::record || type == Type::run)
      std::ranges::replace(body, static_cast<char>(Type::launch), '\0');
    // A huge grid is valid, and would take for ever; so is an indirect one.
    if (type == Type::launch && body.size() >= 8 * 16) {
      for (const std::size_t word : {3U, 4U, 5U})
        body.replace(8 * word, 8, encoded(body[8 * word] & 3));
      body.replace(8 * 15, 8, encoded(0));
    }
    // These would call strangers, run the input as code, or keep something for later inputs.
    if (type != Type::add_peer && type != Type::compile && type != Type::load &&
        type != Type::keep && type != Type::put_back && type != Type::close)
      add(type, body, type == Type::write ? in.byte() % 65U : 0);
  }
  add(Type::close, "");
  wait_for_the_last();
}

}  // namespace

Target frames_target() {
  using namespace wire;
  const auto send_bytes = [](int type, int kind, int serial, int first = 0, int second = 0,
                             std::initializer_list<int> body = {}, int error = 0, int flags = 0) {
    return input_of(
               {type, error, kind, flags, serial, first, second, static_cast<int>(body.size())}) +
           input_of(body);
  };
  const auto receive_bytes = [](int type) { return input_of({await, type}); };
  constexpr int whole = Numbers::power(Caller::segment_power);
  const std::string on_socket = input_of({0}) + receive_bytes(set) + receive_bytes(set);
  const std::string in_memory = input_of({1}) + receive_bytes(set) + receive_bytes(set);
  const auto offer_source = [&](int kind) {
    return in_memory + send_bytes(place, kind, 0, 3, 0, {0}) + send_bytes(offer, 0, 1, 1, 8) +
           send_bytes(set, 0, 1) + receive_bytes(ask);
  };
  const std::string confirm = receive_bytes(pulled) + send_bytes(held, 0, 1) + receive_bytes(done);
  return {
      feed_frames,
      {on_socket + send_bytes(offer, 0, 1, 1, 8) + send_bytes(set, 0, 1) + receive_bytes(ready) +
           input_of({data, 0, 0, 0, 1, 0, 0, 8}) + receive_bytes(done),
       on_socket + send_bytes(paired, 0, 1) + send_bytes(ready, 0, 1) + receive_bytes(data) +
           send_bytes(done, 0, 1) + send_bytes(refuse, 0, 2, 0, 0, {'a'}, 7) +
           send_bytes(message, 0, 1, 1, 0, {'a'}) + receive_bytes(done),
       on_socket + send_bytes(offer, 0, 1, 9, 8) + send_bytes(withdraw, 0, 1, 0, 0, {'a'}, 8) +
           send_bytes(ask_turns, 0, 0, 9) + receive_bytes(turns) + send_bytes(forget, 0, 2, 9) +
           send_bytes(offer, 0, 3, 1, 7, {'a', 2, 4}) + receive_bytes(refuse),
       offer_source(1) + send_bytes(give, 1, 1, 0, whole) + confirm + send_bytes(release, 1, 0, 3),
       offer_source(2) + send_bytes(give, 0, 1, 0, 0, {1, 1, 3, 0, 4, 2, 16}) + receive_bytes(ask) +
           send_bytes(give, 1, 2, 0, whole) + confirm,
       offer_source(0) + send_bytes(give, 1, 1, 0, whole) + receive_bytes(ready) +
           send_bytes(relayed, 0, 1, 0, 0, {0}) + confirm,
       in_memory + send_bytes(ask, 0, 2, 0, 1) + receive_bytes(give) + send_bytes(ask, 2, 2, 0, 2) +
           receive_bytes(give) + send_bytes(ready, 4, 2, 9) + send_bytes(pulled, 0, 2) +
           receive_bytes(held) + send_bytes(done, 0, 2),
       in_memory + send_bytes(place, 1, 0, 3, 0, {0}) + send_bytes(posted, 0, 1, 9) +
           send_bytes(state, 1, 1, 9, 0, {}, 0, 4) + send_bytes(unposted, 0, 1, 9) +
           send_bytes(ask, 3, 1, 0, 1) + receive_bytes(give) +
           send_bytes(ready, 4, 1, 0, 0, {}, 0, 2) + receive_bytes(relayed) +
           send_bytes(drained, 0, 0, 0, 0, {0}) + send_bytes(pulled, 0, 1) + receive_bytes(held),
       on_socket + send_bytes(look_up, 0, 1, 0, 0, {'r'}) + receive_bytes(found) +
           send_bytes(get, 0, 2, 1, 8, {0, 4, 1, 1, 0, 0, 2, 2, 4}) + receive_bytes(got) +
           send_bytes(ready, 0, 3) + receive_bytes(data) + send_bytes(done, 0, 3) +
           send_bytes(put, 0, 1, 2, 8, {0, 8}) + send_bytes(set, 0, 1) + receive_bytes(ready) +
           input_of({data, 0, 0, 0, 1, 0, 0, 8}) + receive_bytes(done) +
           send_bytes(put, 0, 2, 1, 8, {0, 8}) + receive_bytes(refuse),
       on_socket + send_bytes(found, 0, 1, 9, 8) + receive_bytes(look_up) + receive_bytes(get) +
           send_bytes(got, 0, 1, 2, 8) + send_bytes(set, 0, 1) + receive_bytes(ready) +
           input_of({data, 0, 0, 0, 1, 0, 0, 8}) + receive_bytes(done)}};
}

Target requests_target() {
  using pl::client::Type;
  const auto ask = [](Type type, std::initializer_list<int> body = {}) {
    return input_of({static_cast<int>(type) - 128, static_cast<int>(body.size())}) + input_of(body);
  };
  constexpr int ages = Numbers::power(40);
  const std::string write = ask(Type::write, {0, 1, 1, 0, 64}) + input_of({64});
  return {feed_requests,
          {write + ask(Type::fill, {2, 0, 64, 8, 1}) + ask(Type::read, {0, 2, 1, 0, 8, 1, 8, 8}) +
               ask(Type::clear_failure, {1, 0, 8}) + ask(Type::allocate, {1, 100, 1, 0}) +
               ask(Type::release, {8}),
           ask(Type::strided, {1, 0, 64, 2, 2, 2, 2, 32, 8, 4, 0}) +
               ask(Type::blocks, {2, 0, 64, 4, 4, 7, 1, 3, 0}) +
               ask(Type::concat, {2, 4, 0, 8, 1, 56, 8}) +
               ask(Type::copy, {0, 0, ages, 0, 0, 6, 0, 16, 0, 5, 0, 16, 0}) +
               ask(Type::read, {1, 1, 5, 0, 16}),
           ask(Type::receive, {7, 0, ages, 0, 0, 2, 0, 64, 0}) + ask(Type::pending) +
               ask(Type::status) + ask(Type::send, {7, 0, ages, 1, 0, 1, 0, 64, 0}) +
               ask(Type::cancel, {1}) + ask(Type::forget, {7, 0}),
           ask(Type::describe, {0, 0, 0}) + ask(Type::route, {0, 1}) +
               ask(Type::memory_usage, {0}) + ask(Type::trim, {1}) + ask(Type::stats),
           ask(Type::receive_message, {7, 0, ages, 0, 0}) +
               ask(Type::send_message, {7, 0, ages, 0, 8, 1}) + ask(Type::peers),
           ask(Type::expose, {8, 1, 1, 1, 0, 64, 0}) + ask(Type::remote, {0, 8, 1, ages, 0}) +
               ask(Type::get, {64, 1, 0, 0, 16, 8, 16, 0, 2, 0, 8, 0, ages, 0, 0, 0, 0, 0}) +
               ask(Type::put, {64, 1, 0, 0, 16, 0, 8, 0, 2, 8, 8, 0, ages, 0, 0, 0, 0, 0}) +
               ask(Type::on_peer, {1}) + ask(Type::unsubscribe, {1}) + ask(Type::withdraw, {0}),
           ask(Type::record, {0}) + ask(Type::run, {4, 0}) + ask(Type::release, {4}),
           ask(Type::start_profile, {0}) +
               ask(Type::launch, {0, 3, 0,   1,  1, 1, 2, 1, 1, 0,   1, 1, 1, 0,   0, 0, 0,
                                  0, 3, 'p', 35, 1, 1, 1, 0, 8, 'I', 4, 8, 5, 'F', 4, 8, 0}) +
               ask(Type::end_profile, {4})}};
}

}  // namespace test::fuzz
