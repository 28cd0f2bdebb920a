#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "node/node_state.hpp"

namespace peerlane::node {

/// One client's transfers, messages and runs that have not settled, by serial. Thread-safe.
class Halves {
 public:
  explicit Halves(NodeState& node) : node_(node) {}

  /// Before a half with a peer is posted. Throws as `PeerIds::Claim` does.
  void claim(std::uint64_t serial, const PeerIds::Key& key, std::uint64_t space) {
    const std::lock_guard lock(mutex_);
    claims_.emplace(std::piecewise_construct, std::tuple(serial),
                    std::forward_as_tuple(node_.peer_ids, key, space));
  }

  /// Before an access is posted: what its `Remote` lists, which no handle accounts for.
  void count_pieces(std::uint64_t serial, std::uint64_t pieces) {
    const std::lock_guard lock(mutex_);
    if (pieces > 0 && pieces_of_.try_emplace(serial, pieces).second) pieces_ += pieces;
  }
  [[nodiscard]] std::uint64_t pieces() const noexcept { return pieces_; }

  /// It may have settled already.
  void add(std::uint64_t serial, detail::Completion& operation, bool has_peer) {
    operation.retain();
    Half half{{node_.hosting, &operation}, &operation, has_peer};
    const std::lock_guard lock(mutex_);
    if (!operation.settled()) open_.emplace_hint(open_.end(), serial, std::move(half));
  }

  /// Once it has settled or was refused, and before the client hears of that.
  void remove(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    open_.erase(serial);
    claims_.erase(serial);
    if (const auto counted = pieces_of_.extract(serial)) pieces_ -= counted.mapped();
  }

  bool cancel(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(serial);
    return found != open_.end() && found->second.ticket.cancel();
  }

  /// As `Hosting::abandon`.
  void abandon(const Failure& cause, bool even_paired) {
    const std::lock_guard lock(mutex_);
    for (const auto& [serial, half] : open_)
      node_.hosting->abandon(*half.operation, cause, even_paired);
  }

  /// Stops those with peers, paired or not.
  void stop_with_peers(const Failure& cause) {
    const std::lock_guard lock(mutex_);
    for (const auto& [serial, half] : open_) {
      if (half.has_peer) node_.hosting->abandon(*half.operation, cause, true);
    }
  }

  /// How many there are, and the age of the oldest.
  std::pair<std::size_t, std::chrono::nanoseconds> census() {
    const std::lock_guard lock(mutex_);
    return {open_.size(),
            open_.empty() ? Clock::duration{} : Clock::now() - open_.begin()->second.posted};
  }

 private:
  struct Half {
    detail::Ticket ticket;
    detail::Completion* operation = nullptr;
    bool has_peer = false;
    Time posted = Clock::now();
  };

  NodeState& node_;
  std::mutex mutex_;
  std::map<std::uint64_t, Half> open_;
  std::multimap<std::uint64_t, PeerIds::Claim> claims_;
  std::map<std::uint64_t, std::uint64_t> pieces_of_;
  std::atomic<std::uint64_t> pieces_{0};
};

}  // namespace peerlane::node
