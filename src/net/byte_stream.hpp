#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "net/uninherited.hpp"

struct ssl_ctx_st;  // NOLINT(readability-identifier-naming): OpenSSL's name
struct ssl_st;      // NOLINT(readability-identifier-naming): OpenSSL's name

namespace peerlane::net {

/// A connected socket, with or without TLS, whose calls never block. One thread may read while
/// another writes. They throw `peer_lost`, or `unauthorized` for what TLS refuses.
class ByteStream {
 public:
  /// What the socket must have before a call can go on.
  enum class Need { nothing, input, room };

  explicit ByteStream(Descriptor socket);
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  ~ByteStream();

  /// Turns TLS on. A `handshake` must follow.
  void begin_tls(ssl_ctx_st& context, bool as_server);
  Need handshake();
  /// After the handshake: bytes that only the two ends of this TLS session know.
  [[nodiscard]] std::string binding();

  /// Reads what has come into the front of `rest`, which is not empty, and drops that from it. It
  /// needs nothing if it has read a byte.
  Need read(std::span<char>& rest);
  /// Whether `read` may have more, though the socket has no input.
  [[nodiscard]] bool has_buffered();
  /// Writes from the fronts of the two, and drops that from them. It needs nothing once all has
  /// left. Until then, each call must go on with what the last has left.
  Need write(std::string_view& head, std::string_view& body);

  [[nodiscard]] int descriptor() const noexcept { return socket_.get(); }

 private:
  /// After a call of OpenSSL's that has not succeeded.
  Need need_of_tls(int result);
  Need read_tls(std::span<char>& rest);
  Need write_tls(std::string_view& head, std::string_view& body);

  Descriptor socket_;
  Uninherited own_{socket_.get()};
  std::mutex tls_mutex_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  Failure tls_failure_;  ///< OpenSSL tells it only once.
};

}  // namespace peerlane::net
