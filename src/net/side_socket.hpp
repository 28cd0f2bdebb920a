// A Unix socket between two processes of one user and one network namespace, for what no other
// connection can carry: descriptors. No call blocks.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/descriptor.hpp"
#include "net/uninherited.hpp"

namespace peerlane::net {

/// Used by one thread at a time.
class SideSocket {
 public:
  /// Null unless that invitation is open on this machine, and this user's. Throws `unavailable`.
  static std::unique_ptr<SideSocket> join(std::uint64_t invitation);

  explicit SideSocket(Descriptor socket) : socket_(std::move(socket)) {}

  /// As many as the system takes in one message.
  static constexpr std::size_t max_files = 253;

  /// Sends a word, and copies of `files`. False if it could not.
  bool send(std::uint64_t word, std::span<const Descriptor> files = {});
  /// Takes in all that has come. False once the other end has gone.
  bool drain();
  /// The files that were sent with `word`, which is not 0; too few if they have not come, or were
  /// lost. Earlier ones are dropped.
  std::vector<Descriptor> take(std::uint64_t word);

  /// To wait on.
  [[nodiscard]] int number() const noexcept { return socket_.get(); }

 private:
  Descriptor socket_;
  Uninherited own_{socket_.get()};
  std::deque<std::pair<std::uint64_t, std::vector<Descriptor>>> arrived_;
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
