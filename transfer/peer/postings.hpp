#pragma once

#include <map>
#include <optional>

#include "base/node_cache.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// The peer's receives that wait for a send, as far as it has told of them. They let a send know,
/// within its call, that it is the late side. Only the peer says which receive it really meets.
class Postings {
 public:
  struct Posting {
    std::uint64_t number;
    const Place& place;
  };

  void add(std::uint64_t id, std::uint64_t number, const Place& place) {
    require_frame(places_.size() < std::size_t{1} << 24, "too many receives");
    places_[{id, number}] = place;
  }
  std::optional<Place> take(std::uint64_t id, std::uint64_t number) {
    const auto found = places_.find({id, number});
    if (found == places_.end()) return {};
    const Place place = found->second;
    places_.erase(found);
    return place;
  }
  void set_state(std::uint64_t id, std::uint64_t number, Place::State state) {
    if (const auto found = places_.find({id, number}); found != places_.end())
      found->second.state = state;
  }
  void clear() noexcept { places_.clear(); }

  /// The first of `id` whose number is above `after`.
  [[nodiscard]] std::optional<Posting> next(std::uint64_t id, std::uint64_t after = 0) const {
    const auto found = places_.upper_bound({id, after});
    if (found == places_.end() || found->first.first != id) return {};
    return Posting{found->first.second, found->second};
  }

 private:
  CachedMap<std::pair<std::uint64_t, std::uint64_t>, Place> places_;
};

}  // namespace peerlane::transfer
