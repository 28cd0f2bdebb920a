#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// Halves of one side with one peer, which one call is about to post. If the peer is about to post
/// their partners, each end posts one half for them all, and none of them takes a turn.
struct Batch {
  /// `all` is not empty. Two batches are partners if they have the same ids and `shape`.
  Batch(std::vector<std::uint64_t> all, std::string_view shape);

  const std::vector<std::uint64_t> ids;
  const std::string digest;
};

/// One call's attempt to agree on a batch.
struct Agreement {
  enum class State : std::uint8_t { open, awaiting, agreed, refused };

  [[nodiscard]] bool is_decided() const noexcept { return state >= State::agreed; }

  Side side = Side::send;
  std::shared_ptr<const Batch> batch;
  /// That of the one transfer. The sender chooses one that nothing else uses.
  std::uint64_t id = 0;
  State state = State::open;
  std::uint64_t incarnation = 0;  ///< The peer's, with which it is agreed.
};

/// A session's agreements on batches. Guarded by its peer's lock.
///
/// The sender proposes, the receiver answers, and the sender's verdict decides. A receiver that
/// gets no verdict posts its halves one by one. A verdict for the batch has a serial, so it comes
/// in the end, and then fails those halves: the two ends still count the same turns.
class Batches {
 public:
  /// How long the call has waited.
  enum class Patience : std::uint8_t {
    fresh,
    spent,  ///< It takes what has come, and waits for nothing but a verdict.
    gone,   ///< It has been paused, or the verdict is overdue.
  };

  explicit Batches(Session& session) : session_(session) {}

  /// Takes it as far as the peer's frames allow.
  void advance(Agreement& agreement, Patience patience);
  /// A receive of `id` waits, so the sender need not wait for a batch that begins with it.
  void note_receive(std::uint64_t id) {
    if (!proposals_.empty()) refuse_proposals(id);
  }

  void disconnect();
  /// Once no verdict of an earlier connection can come any more.
  void drop_unconfirmed();

  // From the other side. These throw `peer_lost` if that breaks the protocol.
  void take_proposal(const Frame& frame, std::string_view digest);
  void take_answer(const Frame& frame);
  void take_verdict(const Frame& frame);

 private:
  struct Proposal {
    std::uint64_t id;
    std::uint64_t first;  ///< Of the batch's ids.
    std::string digest;
  };
  struct Accepted {
    std::shared_ptr<const Batch> batch;
    bool is_confirmed = false;
    bool is_given_up = false;
  };

  void propose(Agreement& agreement);
  void conclude(Agreement& agreement, Patience patience);
  void accept(Agreement& agreement, Patience patience);
  void await_verdict(Agreement& agreement, Patience patience);
  void answer(std::uint64_t id, bool accepts);
  void refuse_proposals(std::uint64_t first);

  Session& session_;
  /// This end's, each with whether the peer has accepted it yet.
  boost::unordered_flat_map<std::uint64_t, bool> proposed_;
  std::vector<Proposal> proposals_;  ///< The peer's, that have no answer.
  boost::unordered_flat_map<std::uint64_t, Accepted> accepted_;
};

}  // namespace peerlane::transfer
