#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "net/byte_stream.hpp"

namespace peerlane::net {

/// A connected socket whose calls block, for one reading and one writing thread at a time. They
/// throw `peer_lost`, also if no byte moves for their patience.
class Pipe {
 public:
  explicit Pipe(std::shared_ptr<ByteStream> stream) : stream_(std::move(stream)) {}

  /// The next bytes, which stay until the next call of the reader's.
  std::string_view next(std::size_t count);
  void read(std::span<std::byte> all);
  void skip(std::uint64_t count);
  /// How many bytes `next` has at hand.
  [[nodiscard]] std::size_t buffered() const { return end_ - begin_; }

  void write(std::string_view bytes);
  /// Whether the other end is far behind with taking what was written.
  [[nodiscard]] bool is_congested() const noexcept;

  /// Of a Unix socket whose other end this process can see; otherwise 0.
  [[nodiscard]] std::uint64_t remote_pid() const noexcept;

  /// Any thread: fails the reads, and unless `only_reading` the writes, that wait or follow.
  void shut(bool only_reading = false) noexcept;

  std::chrono::nanoseconds read_timeout = std::chrono::nanoseconds::max();
  std::chrono::nanoseconds write_timeout = std::chrono::nanoseconds::max();

 private:
  /// Repeats a call of the stream's until that needs nothing.
  template <class Step>
  void complete(std::chrono::nanoseconds timeout, Step step);
  /// Reads at least one byte.
  std::size_t read_some(std::span<char> room);

  const std::shared_ptr<ByteStream> stream_;
  std::string buffer_;
  std::size_t begin_ = 0;  ///< Of what is unread in it.
  std::size_t end_ = 0;
};

}  // namespace peerlane::net
