// A peer's frames and a client's requests, to a real runtime over its socket.
#include "client/dial.hpp"
#include "client/wire.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/peers/raw_peer.hpp"

namespace test::fuzz {
namespace {

// OpenSSL cleans up at exit, and must do so after the runtimes below have gone.
[[maybe_unused]] const int openssl_started = OPENSSL_init_crypto(0, nullptr);

/// Each byte of the input stands for a number, so that short inputs reach deep.
class Numbers {
 public:
  explicit Numbers(std::string_view input) : rest_(input) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  std::uint8_t byte() {
    return empty() ? 0 : static_cast<std::uint8_t>(std::exchange(rest_, rest_.substr(1))[0]);
  }
  /// Mostly small, and else near a power of two.
  std::uint64_t number() {
    const std::uint64_t code = byte();
    if (code < 224) return code < 128 ? code : code % 4;
    return (code % 8 == 0 ? 0 : std::uint64_t{1} << (code % 8 * 9)) + code / 8 % 4 - 2;
  }

 private:
  std::string_view rest_;
};

}  // namespace

void feed_frames(std::string_view input) {
  static doctest::Context context;  // For the checks of `Raw`, outside a test case.
  context.setAsDefaultForAssertsOutOfTestCases();
  static const pl::ScratchDirectory folder;
  static const pl::Runtime rt({.devices = {"host"},
                               .name = "a",
                               .listen = "unix:" + folder.path("a"),
                               .peer_timeout = 100s});
  const pl::Device device = rt.device(0);
  const pl::Buffer memory = upload(device, repeated(24, 7));
  const wire::Raw raw(folder.path("a"));
  raw.join();
  device.sync();
  const pl::Transfer got = device.receive(1, memory.slice(8, 8), {.peer = "0"});
  const pl::Transfer sent = device.send(2, memory.slice(0, 8), {.peer = "0"});
  const pl::Future<pl::Bytes> message = rt.receive_message(1, {.peer = "0"});

  std::string frames;
  for (Numbers in(input); !in.empty();) {
    const std::uint64_t length = in.byte() % 16;
    frames += static_cast<char>(in.byte() % 72);
    for (int i = 0; i < 3; ++i) frames += static_cast<char>(in.number());
    frames += wire::little(length, 4);
    for (int i = 0; i < 3; ++i) frames += wire::little(in.number(), 8);
    frames.append(length, 'x');
  }
  raw.say(frames);
  raw.hang_up();
  require(raw.is_closed_on(), "the connection stays");
  require(got.wait_for(patience) && sent.wait_for(patience) && message.wait_for(patience),
          "a future never settles");
  const bool has_arrived = !pl::attempt([&] { got.get(); });
  pl::attempt([&] { device.sync(); });
  require(holds(memory.slice(0, 8), repeated(8, 7)) && holds(memory.slice(16, 8), repeated(8, 7)),
          "a byte outside the destination has changed");
  require(!has_arrived || holds(memory.slice(8, 8), repeated(8, 'x')), "a wrong byte");
}

void feed_requests(std::string_view input) {
  using pl::client::Header;
  using pl::client::Type;
  static const LocalNode node({.runtime = {.devices = {"host", "host"},
                                           .limits = {.view_pieces = 4096, .message_bytes = 4096}},
                               .limits = {.client_memory_bytes = mib}});
  std::string requests;
  std::uint64_t serial = 0;
  const auto add = [&](Type type, const std::string& body, std::uint64_t bulk_bytes) {
    requests.append(Header{.type = type,
                           .length = static_cast<std::uint32_t>(body.size()),
                           .serial = ++serial,
                           .first = bulk_bytes}
                        .text());
    requests.append(body).append(bulk_bytes, 'x');
  };
  for (const std::uint64_t device : {0U, 1U})
    add(Type::allocate, wire::little(device, 8) + wire::little(64, 8) + std::string(16, '\0'), 0);
  for (Numbers in(input.substr(0, 1024)); !in.empty();) {
    const auto type = static_cast<Type>(128 + in.byte() % 36);
    std::string body;
    for (int count = in.byte() % 32; count > 0; --count) body += wire::little(in.number(), 8);
    // The one would call strangers, and the others keep something for later inputs.
    if (type != Type::add_peer && type != Type::keep && type != Type::close)
      add(type, body, type == Type::write ? in.byte() % 65U : 0);
  }
  add(Type::close, "", 0);

  const auto pipe = pl::client::dial(node.url(), {.timeout = patience});
  pipe->write(requests);
  const auto end = std::chrono::steady_clock::now() + patience;
  // A read of very many repeated bytes is valid, and is not waited out.
  for (std::uint64_t taken = 0; taken < mib;) {
    const Header answer = Header::of(pipe->next(sizeof answer));
    pipe->skip(answer.length);
    taken += answer.length;
    if (answer.type == Type::answer && answer.serial + answer.first == serial) return;
    require(answer.type != Type::goodbye, "a well-framed request ends the connection");
    require(std::chrono::steady_clock::now() < end, "close is never answered");
  }
}

}  // namespace test::fuzz
