// A peer written from docs/protocol.md, which keeps to it and then does not.
#include <openssl/hmac.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <random>

#include "tests/peers/support.hpp"

namespace {

using namespace test;

enum Type : std::uint8_t {
  introduce = 1,
  propose,
  accept,
  heartbeat,
  offer,
  message,
  paired,
  ready,
  data,
  done,
  withdraw
};

std::string little(std::uint64_t value, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

std::string header(std::uint8_t type, std::uint64_t length, std::uint64_t serial = 0,
                   std::uint64_t first = 0, std::uint64_t second = 0, std::uint8_t error = 0) {
  return little(type, 1) + little(error, 3) + little(length, 4) + little(serial, 8) +
         little(first, 8) + little(second, 8);
}

class Raw {
 public:
  explicit Raw(const std::string& path) {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    const timeval limit{.tv_sec = patience.count(), .tv_usec = 0};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }
  Raw(const Raw&) = delete;
  Raw& operator=(const Raw&) = delete;
  ~Raw() { close(socket_); }

  void say(const std::string& bytes) const {
    send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void hang_up() const { shutdown(socket_, SHUT_WR); }

  /// Fewer if it is closed.
  [[nodiscard]] std::string hear(std::size_t count) const {
    std::string bytes(count, '\0');
    bytes.resize(
        static_cast<std::size_t>(std::max(recv(socket_, bytes.data(), count, MSG_WAITALL), 0L)));
    return bytes;
  }

  [[nodiscard]] std::string next_frame() const {
    std::string frame = hear(32);
    while (frame == header(heartbeat, 0)) frame = hear(32);
    return frame;
  }

  [[nodiscard]] bool is_closed_on() const {
    const auto end = std::chrono::steady_clock::now() + patience;
    while (!hear(1).empty() && std::chrono::steady_clock::now() < end) {
    }
    return std::chrono::steady_clock::now() < end;
  }

  /// As the runtime "0", whose name comes first.
  void join() const {
    const std::string own = "peerlane" + little(1, 4) + little(0, 4) + std::string(32, 'c');
    say(own);
    const std::string said = own + hear(48);
    say(proof("D" + said));
    REQUIRE(hear(32) == proof("L" + said));
    say(header(introduce, 1, 0, 1024, 100'000) + "0");
    REQUIRE(hear(33) == header(introduce, 1, 0, mib, 100'000) + "a");
    say(header(propose, 0, 77));
    REQUIRE(hear(32) == header(accept, 0));
  }

 private:
  static std::string proof(const std::string& text) {
    std::string bytes(32, '\0');
    HMAC(EVP_sha256(), "", 0, reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(bytes.data()), nullptr);
    return bytes;
  }

  int socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

struct Listening {
  Listening() {
    rt.add_peer("0");
    rt.add_peer("b", bystander.address());
    bystander.add_peer("a");
  }

  /// Joins, and offers 8 bytes to a receive.
  pl::Transfer begin(const Raw& raw) {
    raw.join();
    device.sync();
    pl::Transfer got = device.receive(5, y, {.peer = "0"});
    raw.say(header(offer, 0, 1, 5, 8));
    REQUIRE(raw.next_frame() == header(ready, 0, 1));
    return got;
  }

  pl::ScratchDirectory scratch;
  std::string path = scratch.path("a");
  pl::Runtime rt{{.devices = {rig().devices[0]},
                  .name = "a",
                  .listen = "unix:" + path,
                  .secret = secret,
                  .peer_timeout = 100s}};
  pl::Runtime bystander{peer_options("b", 1)};
  pl::Device device = rt.device(0);
  pl::Buffer y = upload(device, repeated(8, 0));
};

TEST_CASE_FIXTURE(Listening, "version 1 of the wire is exactly these bytes") {
  const Raw raw(path);
  const pl::Transfer got = begin(raw);
  raw.say(header(64, 5) + "later" + header(data, 8, 1, 0) + "xxxxxxxx");
  CHECK(raw.next_frame() == header(done, 0, 1));
  CHECK(holds(y, repeated(8, 'x')));
  const auto sent = rt.send_message(6, repeated(2, 'm'), {.peer = "0"});
  CHECK(raw.next_frame() == header(message, 2, 1, 6));
  CHECK(raw.hear(2) == "mm");
  raw.say(header(done, 0, 1) + header(offer, 3, 2, 5, 8, 8) + "\x1b[m");
  sent.get();
  CHECK_FAILS(device.receive(5, y, {.peer = "0"}).get(), cancelled, "\\x1b[m");
}

TEST_CASE_FIXTURE(Listening,
                  "a frame that is garbage, cut short or too long closes that connection only") {
  const std::vector<std::string> faults = {
      header(63, 0),
      header(propose, 0, 1),
      header(offer, 0, 9, 5, 8),
      header(offer, 1, 2, 5, 8) + "x",
      header(message, 1 << 30, 2),
      header(withdraw, 1 << 20, 1, 0, 0, 1),
      header(withdraw, 0, 1),
      header(data, 0xffffffff, 1),
      header(data, 9, 1) + "123456789",
      header(data, 4, 1) + "1234",
      header(data, 8, 1, 1024) + "12345678",
      header(data, 8, 1, ~0UL - 3) + "12345678",
      header(data, 8, 2) + "12345678",
      header(offer, 0, 2, 6, 8) + header(data, 8, 2) + "12345678",
      header(data, 8, 1) + "1234",
      "short"};
  for (std::size_t i = 0; i < faults.size(); ++i) {
    CAPTURE(i);
    const Raw raw(path);
    const pl::Transfer got = begin(raw);
    raw.say(faults[i]);
    if (i + 2 >= faults.size()) raw.hang_up();
    CHECK_FAILS(got.get(), peer_lost, i + 2 < faults.size() ? "protocol" : "closed");
    CHECK(raw.is_closed_on());
  }
  y.clear_failure();
  CHECK(holds(y, repeated(8, 0)));
  CHECK(arrives(rt, "a", bystander, "b"));
}

TEST_CASE_FIXTURE(Listening, "random frames never harm the runtime") {
  std::mt19937 random(1);
  const Setting quiet("PEERLANE_LOG", "off");
  for (int round = 0; round < scaled(300); ++round) {
    const Raw raw(path);
    const pl::Transfer got = begin(raw);
    const pl::Transfer sent = device.send(5, device.allocate(8), {.peer = "0"});
    for (std::uint64_t serial = 1; serial < 9;) {
      const auto type = static_cast<std::uint8_t>(4 + random() % 12);
      const std::uint64_t length = type == data ? 8 : 0;
      const bool offers = type == offer || type == message;
      raw.say(header(type, length, offers ? ++serial : 1 + random() % 2, type == data ? 0 : 5, 8,
                     type == withdraw || type == 12 ? 7 : 0) +
              std::string(length, 'x'));
    }
    raw.hang_up();
    REQUIRE((raw.is_closed_on() && got.wait_for(patience) && sent.wait_for(patience)));
    (void)mismatch([&] { device.sync(); }, pl::Errc::peer_lost);
  }
  CHECK(arrives(rt, "a", bystander, "b"));
}

TEST_CASE("another version, another protocol and silence are turned away") {
  const pl::ScratchDirectory scratch;
  const Setting level("PEERLANE_LOG", "warning");
  const pl::Runtime rt({.devices = {"host"},
                        .name = "a",
                        .listen = "unix:" + scratch.path("a"),
                        .peer_timeout = 500ms});
  const std::string log = stderr_of([&] {
    for (const std::string& greeting :
         {"peerlane" + little(2, 4), std::string("GET / HTTP/1.1\r\n\r\n"), std::string()}) {
      const Raw raw(scratch.path("a"));
      raw.say(greeting);
      CHECK(raw.is_closed_on());
    }
  });
  CHECK(log.find("version 2 of the protocol, and this runtime 1") != std::string::npos);
}

}  // namespace
