#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <functional>
#include <mutex>
#include <string>

namespace peerlane::node {

/// Which clients have used each transfer id, so that its failed turns go once they all have.
/// Thread-safe.
///
/// A client's ids are listed only up to a limit. One that has used more counts as using all.
class IdUsers {
 public:
  /// An id, and its peer.
  using Key = std::pair<std::uint64_t, std::string>;
  using Keys = boost::unordered_flat_set<Key>;

  /// One client's.
  struct User {
    Keys used;
    bool uses_all = false;
  };

  IdUsers(std::size_t most_listed, std::function<void(const Key&)> forget)
      : most_listed_(most_listed), forget_(std::move(forget)) {}

  /// Before a half takes its turn.
  void use(User& user, const Key& key);
  /// A half has failed, and may have left a turn.
  void note_failure(const Key& key);
  void note_forgotten(const Key& key);
  /// Once all its halves have settled.
  void leave(User& user);

 private:
  const std::size_t most_listed_;
  const std::function<void(const Key&)> forget_;
  std::mutex mutex_;
  boost::unordered_flat_map<Key, std::size_t> users_;
  std::size_t users_of_all_ = 0;
  Keys failed_;
};

}  // namespace peerlane::node
