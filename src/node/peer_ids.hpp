#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "base/failure.hpp"

namespace peerlane::node {

/// Which space is using each id with each peer. A peer sees one runtime in a node, and so could not
/// tell two apart. Thread-safe.
class PeerIds {
 public:
  struct Key {
    std::uint64_t id = 0;
    bool is_message = false;
    std::string peer;

    bool operator<(const Key& other) const {
      return std::tie(id, is_message, peer) < std::tie(other.id, other.is_message, other.peer);
    }
  };

 private:
  struct Use {
    std::uint64_t space;
    std::uint64_t claims = 0;
  };
  using Uses = std::map<Key, Use>;

 public:
  /// Keeps other spaces from the id for as long as it lives.
  class Claim {
   public:
    /// Throws `invalid_argument` if another space has one.
    Claim(PeerIds& ids, Key key, std::uint64_t space) : ids_(ids) {
      const std::lock_guard lock(ids.mutex_);
      use_ = ids.uses_.try_emplace(std::move(key), Use{space}).first;
      if (use_->second.space != space)
        raise(Errc::invalid_argument,
              "id {} with the peer {} is ambiguous: another client has an unfinished {} of it; "
              "use another id, or give both clients one `.space`",
              use_->first.id, quote(use_->first.peer),
              use_->first.is_message ? "message" : "transfer");
      ++use_->second.claims;
    }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() {
      const std::lock_guard lock(ids_.mutex_);
      if (--use_->second.claims == 0) ids_.uses_.erase(use_);
    }

   private:
    PeerIds& ids_;
    Uses::iterator use_;
  };

 private:
  std::mutex mutex_;
  Uses uses_;
};

}  // namespace peerlane::node
