#pragma once

#include <peerlane/peers.hpp>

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
      if (const Key* const taken = ids.rival_of(key, space))
        raise(Errc::invalid_argument,
              "id {} with {} is ambiguous: another client has an unfinished {} of it; "
              "use another id, or give both clients one `.space`",
              key.id, taken->peer == any_peer ? "any peer" : "the peer " + quote(taken->peer),
              key.is_message ? "message" : "transfer");
      use_ = ids.uses_.try_emplace(std::move(key), Use{space}).first;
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
  /// What another space has claimed that `key` overlaps; or null. `any_peer` overlaps every peer.
  [[nodiscard]] const Key* rival_of(const Key& key, std::uint64_t space) const {
    for (const std::string* peer : {&key.peer, &any_peer}) {
      const auto use = uses_.find({key.id, key.is_message, *peer});
      if (use != uses_.end()) return use->second.space != space ? &use->first : nullptr;
      if (!key.is_message) break;
    }
    if (key.peer != any_peer) return nullptr;
    for (auto use = uses_.lower_bound({key.id, true, ""});
         use != uses_.end() && use->first.id == key.id; ++use) {
      if (use->second.space != space) return &use->first;
    }
    return nullptr;
  }

  std::mutex mutex_;
  Uses uses_;
};

}  // namespace peerlane::node
