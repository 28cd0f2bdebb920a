#pragma once

#include <peerlane/limits.hpp>

#include <boost/unordered/unordered_flat_set.hpp>
#include <string>
#include <vector>

#include "transfer/peer/accesses.hpp"
#include "transfer/peer/batches.hpp"
#include "transfer/peer/inbox.hpp"
#include "transfer/peer/receives.hpp"
#include "transfer/peer/sends.hpp"
#include "transfer/peer/serving.hpp"

namespace peerlane::transfer {

/// The pairing with one peer, across all connections with it. It is a state machine: calls and
/// frames go in, and frames and lists of transfers to act on come out. It has no lock, thread or
/// socket, and moves no data.
///
/// A send is offered to the other side at its call. The receiving side alone pairs halves and keeps
/// turns, so the two can never disagree. They count from zero only if one of them no longer has the
/// session: it has restarted.
class Session {
 public:
  enum class State {
    disconnected,  ///< New halves wait for the next connection.
    resuming,      ///< The peer is repeating what the last one lost. New receives still wait.
    connected,
  };

  /// `name` is this side's. The peer's first incarnation is the one after `incarnation_before`.
  Session(std::string name, std::string peer, const Limits& limits,
          std::uint64_t incarnation_before = 0);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() = default;

  // From this side.
  /// Takes the half's turn; with a `refusal`, only that. Throws, and takes none, as `Matcher` does.
  void offer(const PeerTransferPtr& half, const Failure& refusal);
  /// All the work before it has finished.
  void open_gate(PeerTransfer& half);
  /// The same for one that has a partner to wait for.
  void clear_to_go(PeerTransfer& half);
  /// And a send's bytes are in its place.
  void ready(PeerTransfer& half);
  /// More than the caller's stream holds it back.
  void hold_back(PeerTransfer& half);
  /// Ends it, and its partner too. Does nothing if it is over.
  void abort(PeerTransfer& half, const Failure& cause);
  void abort_all(const Failure& cause);
  /// Aborts those that were posted by `time` and do not await a lost peer. Returns when the first
  /// of the later ones was posted, or `never`.
  Time give_up_to(Time time, const Failure& cause);
  /// For a half whose owner is closing: lets it go on only if it is paired, which for a send the
  /// peer decides. False if it must be aborted now.
  bool wind_up(PeerTransfer& half, const Failure& cause);
  void forget(std::uint64_t id);

  // From its connection.
  [[nodiscard]] Resumption resumption() const;
  /// With `shares_places`, each half says where its bytes lie, and a route is chosen only once both
  /// are ready.
  void connect(const Resumption& other, std::uint64_t token, bool shares_places);
  /// Ends all halves, which keep their turns.
  void disconnect(const Failure& cause);
  /// False unless the frame is about pairing. Throws `peer_lost` if it breaks the protocol.
  bool handle(const Frame& frame, std::string_view body);
  /// These do nothing without a connection.
  void send_frame(Frame frame, std::string_view body = {});
  void send_failure(Frame frame, const Failure& cause);

  // For its sides.
  [[nodiscard]] Failure failure_in(const Frame& frame, std::string_view body) const;
  void set_caught_up();
  void open(const PeerTransferPtr& half);
  void send_place(const Place& place, std::size_t device);
  /// The place that came just ahead of an `offer` or a `posted`.
  Place take_place() { return std::exchange(next_place_, {}); }
  void set_paired(PeerTransfer& half);
  void set_choice(PeerTransfer& half, const RouteChoice& choice);
  void set_ready(PeerTransfer& half);
  void set_cleared(PeerTransfer& half);
  /// For one whose sender cannot take the route that was chosen.
  void unset_cleared(PeerTransfer& half);
  void end(PeerTransfer& half, const Failure& outcome);

  [[nodiscard]] const std::string& peer() const noexcept { return peer_; }
  [[nodiscard]] const Limits& limits() const noexcept { return limits_; }
  [[nodiscard]] bool is_connected() const noexcept { return state_ != State::disconnected; }
  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] bool shares_places() const noexcept { return shares_places_; }
  /// 0 before the first connection.
  [[nodiscard]] std::uint64_t incarnation() const noexcept { return id_ != 0 ? incarnation_ : 0; }
  /// As a report has it: 0 for this runtime.
  [[nodiscard]] std::uint64_t peers_incarnation() const noexcept {
    return peer_.empty() ? 0 : incarnation();
  }
  [[nodiscard]] bool is_idle() const noexcept { return open_.empty(); }
  /// How many transfers are ready on both sides.
  [[nodiscard]] std::uint64_t under_way() const noexcept {
    return std::max(draining_, accesses.under_way());
  }
  /// Whether a half may soon end without a further call on either side.
  [[nodiscard]] bool is_draining() const noexcept {
    return under_way() > 0 || sends.awaits_answer();
  }
  [[nodiscard]] std::uint64_t failed_turns() const noexcept {
    return sends.failed_turns() + receives.failed_turns();
  }

  // Set before its first use.
  std::weak_ptr<Peer> carrier;
  std::uint64_t space = 0;  ///< Of this runtime's own messages.
  // What the sessions of one runtime share.
  std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
  std::shared_ptr<Exposures> exposures = std::make_shared<Exposures>(0);

  /// Frames for the other side, each with its body. The connection takes them.
  std::string outbox;
  /// Sends that wait for their stage to be filled.
  std::vector<PeerTransferPtr> unstaged;
  /// With `shares_places`, halves that have been paired.
  std::vector<PeerTransferPtr> paired;
  /// Sends that are ready on both sides. The connection takes them too.
  std::vector<PeerTransferPtr> cleared;
  /// Without `shares_places`, sends that have become ready before their receiver has said so.
  std::vector<PeerTransferPtr> uncleared;
  /// Receives that are ready, and paired, for a route.
  std::vector<PeerTransferPtr> undecided;
  /// Accesses that are new or have become ready, for a transport to map, or else to decline.
  std::vector<PeerTransferPtr> accessing;
  /// Halves that are over. The session's owner takes them.
  std::vector<PeerTransferPtr> ended;

 private:
  void begin(PeerTransfer& half);

  const std::string name_;
  const std::string peer_;
  const Limits limits_;
  State state_ = State::disconnected;
  std::uint64_t id_ = 0;
  bool is_confirmed_ = false;  ///< The peer is known to have had this `id_`.
  std::uint64_t incarnation_;
  bool shares_places_ = false;
  Place next_place_;
  std::uint64_t draining_ = 0;
  Fallbacks fallbacks_;  ///< By side and device.
  boost::unordered_flat_set<PeerTransferPtr, std::hash<PeerTransferPtr>> open_;

 public:
  /// For halves that name none.
  const std::shared_ptr<Account> own_account = std::make_shared<Account>();
  Sends sends{*this};
  Receives receives{*this};
  Accesses accesses{*this};
  Serving serving{*this};
  Batches batches{*this};
};

}  // namespace peerlane::transfer
