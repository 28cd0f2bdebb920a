#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transfer/matcher.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/messages.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// The receiving side of a session: it pairs one peer's sends with this runtime's receives, and
/// keeps the turns of both. Guarded by its peer's lock.
class Receives {
 public:
  explicit Receives(Session& session);
  Receives(const Receives&) = delete;
  Receives& operator=(const Receives&) = delete;
  ~Receives() = default;

  // As `Session` has them.
  void offer(const PeerTransferPtr& receive, const Failure& refusal);
  void ready(PeerTransfer& receive);
  void abort(PeerTransfer& receive, const Failure& cause);
  void send_state(const PeerTransfer& receive);
  void forget(std::uint64_t id);
  void forget_all();

  /// Once its own halves have ended: the peer's sends that wait have failed, and keep their turns.
  void lose(const Failure& cause);
  /// Drops the turns of the peer's former incarnation. Its messages stay.
  void restart();
  /// The receives that have waited for a connection get their turns once the peer has repeated its
  /// serials up to `last_repeated`. So its old failures and `forget`s meet only old turns.
  void resume(std::uint64_t last_repeated, std::uint64_t peers_pending_operations);

  // From its connection.
  /// Gives an `undecided` receive its route, or fails it if another route was insisted on.
  /// For a push, `grant` is its claim.
  void go(PeerTransfer& receive, RouteReason why, std::uint64_t grant = 0);
  /// All its bytes are in place or in its stage, from copies that the sender took.
  void landed(PeerTransfer& receive);
  /// The same from the sender's own memory, which that must yet say that it has held.
  void pulled(PeerTransfer& receive);

  // From the other side. These throw `peer_lost` if that breaks the protocol.
  /// A frame that has the next serial.
  void take_next(const Frame& frame, std::string_view body);
  void take_set(const Frame& frame);
  void take_state(const Frame& frame);
  void take_held(const Frame& frame);
  void take_withdrawal(const Frame& frame, std::string_view body);
  /// Tells the peer how many failed turns its sends of that id have here.
  void send_turns(bool is_message, std::uint64_t id);
  /// For the bytes of a small transfer by tcp, which may have been sent before any route was
  /// chosen. Returns their receive if that has chosen tcp. Until it chooses they are kept, `window`
  /// in all.
  PeerTransferPtr take_small(std::uint64_t serial, std::string_view bytes, std::uint64_t window);
  /// After `go`: gives up the bytes that were kept for it, if any were.
  std::optional<std::string> take_eager(const PeerTransfer& receive);
  /// The receive that a chunk is for, which came by `route`; null if it is over.
  PeerTransferPtr receive_of(std::uint64_t serial, Route route);
  /// The receive that the offer is paired with, or null.
  [[nodiscard]] PeerTransfer* find(std::uint64_t serial) const;

  /// For a half that its end has given up on, and will never post. It counts as this end's, since
  /// the peer's limits do not bound a batch.
  void take_failed_turn(Side side, std::uint64_t id, const Failure& cause);

  // For its messages too.
  void meet_failed_turn(PeerTransfer& receive, const Failure& turn, const Failure& refusal);
  void send_refusal(std::uint64_t serial, const Failure& cause, bool keeps_turn);

  [[nodiscard]] std::uint64_t last_offered() const noexcept { return last_offered_; }
  [[nodiscard]] bool is_awaited(const PeerTransfer& receive) const;
  /// Whether as many sends of that id have come as receives were posted.
  [[nodiscard]] bool is_level(std::uint64_t id) const {
    return is_caught_up() && !transfers_.has_line(id);
  }
  /// Whether more receives have been.
  [[nodiscard]] bool is_ahead(std::uint64_t id) const;
  [[nodiscard]] std::uint64_t failed_turns() const noexcept {
    return transfers_.failed_turns(Side::receive) + deferred_.failed_turns(Side::receive);
  }

  /// Unless it is empty, it is told of each send and message that has found no receive.
  std::function<void(bool is_message, std::uint64_t id)> on_unmatched;

 private:
  /// A send of the other side's.
  struct Offer : Half {
    std::uint64_t serial = 0;
    Place place;
    bool can_push = false;
    bool expects_partner = false;
    PeerTransferPtr receive;
    std::optional<std::string> eager;  ///< Its bytes, until it has a route.
  };

  [[nodiscard]] bool is_caught_up() const noexcept;
  Matcher& line_of_receives() noexcept { return is_caught_up() ? transfers_ : deferred_; }
  void post(PeerTransfer& receive);
  void drop_failed_turns(std::uint64_t id);
  void catch_up();
  Offer& add_offer(const Frame& frame);
  void take_offer(const Frame& frame, std::string_view body);
  void take_one_sided(const Frame& frame, std::string_view body);
  void pair(Offer& offer, PeerTransfer& receive);
  std::optional<std::string> take_eager(Offer& offer);
  void erase_offer(std::uint64_t serial);
  void refuse(Offer& offer, const Failure& cause, bool keeps_turn = false);

  Session& session_;
  const std::shared_ptr<Account> peers_account_ = std::make_shared<Account>();
  std::uint64_t max_peers_records_ = 0;
  std::uint64_t last_offered_ = 0;
  std::uint64_t last_repeated_ = 0;
  std::uint64_t last_posting_ = 0;
  /// Ids that were forgotten before the session was `connected`. The peer may still repeat failures
  /// of them.
  boost::unordered_flat_set<std::uint64_t> forgotten_;
  boost::unordered_flat_map<std::uint64_t, std::unique_ptr<Offer>> offers_;  ///< By serial.
  std::uint64_t eager_bytes_ = 0;                                            ///< Of them all.
  Matcher transfers_;
  /// Receives that were posted without a connection. They meet the turns above only if the next one
  /// is with the same incarnation.
  Matcher deferred_;

 public:
  Messages messages;
};

}  // namespace peerlane::transfer
