#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cstdint>
#include <functional>
#include <mutex>

namespace peerlane::node {

/// Which clients have used each transfer id, so that its failed turns go once they all have.
/// Thread-safe.
///
/// A client's ids are listed only up to a limit. One that has used more counts as using all.
class IdUsers {
 public:
  using Ids = boost::unordered_flat_set<std::uint64_t>;

  /// One client's.
  struct User {
    Ids used;
    bool uses_all = false;
  };

  IdUsers(std::size_t most_listed, std::function<void(std::uint64_t)> forget)
      : most_listed_(most_listed), forget_(std::move(forget)) {}

  /// Before a half takes its turn.
  void use(User& user, std::uint64_t id);
  /// A half has failed, and may have left a turn.
  void note_failure(std::uint64_t id);
  void note_forgotten(std::uint64_t id);
  /// Once all its halves have settled.
  void leave(User& user);

 private:
  const std::size_t most_listed_;
  const std::function<void(std::uint64_t)> forget_;
  std::mutex mutex_;
  boost::unordered_flat_map<std::uint64_t, std::size_t> users_;
  std::size_t users_of_all_ = 0;
  Ids failed_;
};

}  // namespace peerlane::node
