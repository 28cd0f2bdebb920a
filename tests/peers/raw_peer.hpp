// A peer written from docs/protocol.md, and a runtime for it to call.
#pragma once

#include <openssl/hmac.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/peers/support.hpp"

namespace test::wire {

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
  withdraw,
  refuse,
  forget,
  waiting,
  set,
  place,
  ask,
  give,
  release,
  relayed,
  drained,
  pulled,
  held,
  ask_turns = 26,
  turns,
  devices,
  posted,
  unposted,
  state,
  pushed,
  unable,
  closed,
  look_up,
  found,
  get,
  put,
  got,
  exposed,
  withdrawn,
  retire,
  reopen,
  bind_frame = 46,
  unbound,
  batch,
  batch_answer,
  batch_verdict
};

inline std::string little(std::uint64_t value, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

inline std::string header(std::uint8_t type, std::uint64_t length, std::uint64_t serial = 0,
                          std::uint64_t first = 0, std::uint64_t second = 0,
                          std::uint8_t error = 0) {
  return little(type, 1) + little(error, 3) + little(length, 4) + little(serial, 8) +
         little(first, 8) + little(second, 8);
}

inline std::string with_kind(std::string frame, char kind) {
  frame[2] = kind;
  return frame;
}

inline const std::string one_host_device = header(devices, 1) + "\n";

class Raw {
 public:
  static constexpr std::uint64_t token = 77;

  explicit Raw(const std::string& path) {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    const timeval limit{.tv_sec = test_timeout.count(), .tv_usec = 0};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }
  Raw(const Raw&) = delete;
  Raw& operator=(const Raw&) = delete;
  ~Raw() { close(socket_); }

  void send_bytes(const std::string& bytes) const {
    send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void hang_up() const { shutdown(socket_, SHUT_WR); }

  /// Whether bytes have come, or it is closed.
  [[nodiscard]] bool has_news() const {
    pollfd watched{.fd = socket_, .events = POLLIN, .revents = 0};
    return poll(&watched, 1, 0) > 0;
  }

  /// Fewer if it is closed.
  [[nodiscard]] std::string receive_bytes(std::size_t count) const {
    std::string bytes(count, '\0');
    std::size_t done = 0;
    while (done < count) {
      const ssize_t got = TEMP_FAILURE_RETRY(recv(socket_, &bytes[done], count - done, 0));
      if (got <= 0) break;
      done += static_cast<std::size_t>(got);
    }
    bytes.resize(done);
    return bytes;
  }

  [[nodiscard]] std::string next_frame() const {
    std::string frame = receive_bytes(32);
    while (frame == header(heartbeat, 0)) frame = receive_bytes(32);
    return frame;
  }

  [[nodiscard]] bool is_closed_on() const {
    const auto end = std::chrono::steady_clock::now() + test_timeout;
    while (!receive_bytes(1).empty() && std::chrono::steady_clock::now() < end) {
    }
    return std::chrono::steady_clock::now() < end;
  }

  /// As the runtime "0", whose name comes first. With a token, this is a data socket.
  void greet(std::uint64_t connection) const {
    const std::string own = "peerlane" + little(5, 4) + little(0, 4) + std::string(32, 'c');
    send_bytes(own);
    const std::string said = own + receive_bytes(48);
    send_bytes(proof("D" + said));
    REQUIRE(receive_bytes(32) == proof("L" + said));
    send_bytes(header(introduce, 1, connection, 1024, 100'000) + "0");
    REQUIRE(receive_bytes(33) == header(introduce, 1, 0, mib, 100'000) + "a");
  }

  /// Greets, and connects. With an invitation, it offers `ipc`. With a
  /// session, it has taken so many serials of that. Returns how many the runtime has taken.
  std::uint64_t join(std::uint64_t invitation = 0,  // NOLINT(modernize-use-nodiscard)
                     std::uint64_t session = 0, std::uint64_t taken = 0) const {
    greet(0);
    const std::string limits = little(1'000'000, 8) + little(1'000'000, 8);
    send_bytes(header(propose, 40, token, invitation != 0 ? 1 : 0, invitation) +
               little(session, 8) + little(taken, 8) + little(0, 8) + limits);
    REQUIRE(receive_bytes(32) == header(accept, 40, 0, invitation != 0 ? 9 : 0));
    const std::string resumption = receive_bytes(40);
    REQUIRE(resumption.ends_with(limits));
    send_bytes(header(heartbeat, 0));
    resumption.copy(reinterpret_cast<char*>(&taken), 8, 8);
    return taken;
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
  explicit Listening(const std::string& name = rig().devices[0])
      : rt({.devices = {name},
            .name = "a",
            .listen = "unix:" + path,
            .secret = secret,
            .peer_timeout = 100s}) {
    rt.add_peer("0");
    rt.add_peer("b", bystander.address());
    bystander.add_peer("a");
  }

  /// Joins, and offers 8 bytes to a receive.
  pl::Transfer begin(const Raw& raw) {
    raw.join();
    device.sync();
    pl::Transfer got = device.receive(5, y, {.peer = "0"});
    raw.send_bytes(header(offer, 0, 1, 5, 8));
    REQUIRE(raw.next_frame() == header(ready, 0, 1));
    return got;
  }

  pl::ScratchDirectory scratch;
  std::string path = scratch.path("a");
  pl::Runtime rt;
  pl::Runtime bystander{peer_options("b", 1)};
  pl::Device device = rt.device(0);
  pl::Buffer y = upload(device, repeated(8, 0));
};

}  // namespace test::wire
