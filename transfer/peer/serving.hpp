#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <functional>
#include <map>

#include "transfer/peer/exposures.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// The side of a session that answers the peer's look-ups, checks its accesses, and posts their
/// partners. Guarded by its peer's lock.
class Serving {
 public:
  explicit Serving(Session& session) : session_(session) {}

  // From the other side.
  /// Without a name, it takes back the look-up of that number.
  void take_look_up(const Frame& frame, std::string_view name);
  void take_get(const Frame& frame, std::string_view body);
  /// The receive for a `put`. Throws what that is refused with.
  PeerTransferPtr take_put(const Frame& frame, std::string_view body);

  /// That exposure has opened or failed: answers the look-ups that wait for it.
  void answer_waiting(std::uint64_t id);
  /// It has been removed: does the same, and aborts the accesses to it.
  void withdraw(std::uint64_t id);
  /// For a half of its own that has ended.
  void forget(PeerTransfer& half);
  void disconnect() noexcept {
    waiting_.clear();
    awaited_.clear();
  }

  /// Unless it is empty, it is told of each exposure that the peer has found or accessed, before
  /// the peer is.
  std::function<void(const ExposurePtr&)> on_use;

 private:
  /// Answers the request of that number with what `step` throws.
  template <class Step>
  void or_refuse(std::uint64_t number, Step step);
  void check_room() const;
  void answer(std::uint64_t number, const Exposures::Found& found);
  PeerTransferPtr serve(Side side, const Frame& frame, std::string_view body);

  Session& session_;
  // The look-ups of exposures that are not open yet.
  std::set<std::pair<std::uint64_t, std::uint64_t>> waiting_;  ///< Exposure and number.
  std::map<std::uint64_t, std::uint64_t> awaited_;             ///< The exposure, by number.

  boost::unordered_flat_map<std::uint64_t, boost::unordered_flat_set<PeerTransfer*>> halves_;
  std::uint64_t half_count_ = 0;
};

}  // namespace peerlane::transfer
