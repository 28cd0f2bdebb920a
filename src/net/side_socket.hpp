// A Unix socket between two processes of one user and one network namespace, for what no other
// connection can carry: descriptors. No call blocks.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "base/descriptor.hpp"
#include "net/uninherited.hpp"

namespace peerlane::net {

/// Used by one thread at a time.
class SideSocket {
 public:
  /// Null unless that invitation is open on this machine, and this user's.
  static std::unique_ptr<SideSocket> join(std::uint64_t invitation);

  explicit SideSocket(Descriptor socket) : socket_(std::move(socket)) {}

  /// Sends a word, and a copy of `file` unless that is null. False if it could not.
  bool send(std::uint64_t word, const Descriptor* file = nullptr);
  /// Takes in all that has come. False once the other end has gone.
  bool drain();
  /// The file that was sent with `word`, which is not 0; none if it has not come, or was lost.
  /// Earlier ones are dropped.
  Descriptor take(std::uint64_t word);

  /// To wait on.
  [[nodiscard]] int number() const noexcept { return socket_.get(); }

 private:
  Descriptor socket_;
  Uninherited own_{socket_.get()};
  std::deque<std::pair<std::uint64_t, Descriptor>> arrived_;
};

/// A socket with a random abstract name, which listens while this lives.
class Invitation {
 public:
  /// Throws `unavailable`.
  Invitation();

  /// Never 0.
  [[nodiscard]] std::uint64_t number() const noexcept { return number_; }
  /// The next that has joined and is this user's, or null.
  std::unique_ptr<SideSocket> next_guest();

 private:
  std::uint64_t number_;
  Descriptor socket_;
  Uninherited own_{socket_.get()};
};

}  // namespace peerlane::net
