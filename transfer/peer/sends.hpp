#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <deque>

#include "transfer/matcher.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/postings.hpp"

namespace peerlane::transfer {

/// The sending side of a session: this runtime's sends and `send_message`s to one peer. Guarded by
/// its peer's lock.
///
/// Whatever takes or drops a turn has a serial, and is remembered until it is answered. After a
/// loss, the next connection repeats what the peer has not taken, so no turn goes missing.
class Sends {
 public:
  explicit Sends(Session& session);
  Sends(const Sends&) = delete;
  Sends& operator=(const Sends&) = delete;
  ~Sends() { drop_records(); }

  /// From now on, no send is ambiguous: those of all devices take turns in the order of the calls.
  void mix_devices() noexcept { mixes_devices_ = true; }

  // As `Session` has them.
  void offer(const PeerTransferPtr& send, Failure refusal);
  void ready(PeerTransfer& send);
  void abort(PeerTransfer& send, const Failure& cause);
  void send_state(PeerTransfer& send);
  void forget(std::uint64_t id);
  void forget_all();
  /// For a send that is open and ready, and takes no turn. `frame` is a `put` or a `got`.
  void offer_one_sided(PeerTransfer& send, Frame frame, std::string_view body);
  /// Sends the verdict for a batch, which the peer has accepted.
  void confirm_batch(std::uint64_t id);
  /// Asks the peer to refuse a send that is `closing`, unless its receive has come.
  void withdraw_if_unpaired(const PeerTransfer& send);

  /// Makes it eager, unless the receiver would then have to keep more than `window` bytes.
  bool make_eager(PeerTransfer& send, std::uint64_t window);

  /// Drops all that was meant for the peer's former incarnation.
  void restart();
  /// Says again what came after `last_taken`, and then all that has waited for a connection.
  void resume(std::uint64_t last_taken, std::uint64_t peers_failed_turns);

  // From the other side. These throw `peer_lost` if that breaks the protocol.
  void take_answer(const Frame& frame, std::string_view body);
  void take_pulled(const Frame& frame);
  void take_turns(const Frame& frame);
  void take_state(const Frame& frame);
  /// Null if it is over.
  [[nodiscard]] PeerTransfer* find(std::uint64_t serial) const;

  /// Whether the next send of `id` is likely to meet a receive that the peer has told of.
  [[nodiscard]] bool is_awaited(std::uint64_t id) const;
  /// For the newest send of its id, while the peer has not answered: takes the receive that it is
  /// likely to meet. Null if there is none, or it cannot tell.
  const Place* guess_partner(PeerTransfer& send);
  [[nodiscard]] bool is_answered(const PeerTransfer& send) const noexcept {
    return send.serial <= last_sent_ - unanswered_.size();
  }

  /// That of a send which is not over.
  [[nodiscard]] Account& account_of(std::uint64_t serial) const;
  /// Those that have been offered, and are not over.
  [[nodiscard]] std::size_t open_count() const noexcept { return open_.size(); }
  [[nodiscard]] std::uint64_t last_sent() const noexcept { return last_sent_; }
  [[nodiscard]] bool awaits_answer() const noexcept { return !unanswered_.empty(); }
  [[nodiscard]] std::uint64_t failed_turns() const noexcept;

  Postings postings;

 private:
  struct Unanswered {
    Frame::Type type;
    std::uint64_t id;
    Failure failure{};  ///< Once it has failed.
  };
  /// Of one id, the sends that are not known to be paired.
  struct Unpaired {
    std::size_t device = 0;
    std::uint64_t count = 0;
    std::uint64_t guesses = 0;     ///< Those that have taken a posting.
    std::uint64_t last_guess = 0;  ///< Its number.
  };
  /// Whether it is of messages, and the id.
  using Key = std::pair<bool, std::uint64_t>;
  /// Failed turns of one id that the peer keeps, or is about to. They count against their sender.
  struct Record {
    std::shared_ptr<Account> account;
    std::uint64_t turns = 0;
  };

  Matcher& deferred(bool is_message) noexcept { return deferred_[is_message ? 1 : 0]; }
  void check_room(const PeerTransfer& send);
  std::uint64_t next_serial(Frame::Type type, std::uint64_t id, Failure failure = {});
  void acknowledge(std::uint64_t serial);
  void announce(PeerTransfer& send);
  void announce_failed(const Half& send, bool is_message, const Failure& cause);
  void set_paired(PeerTransfer& send);
  void uncount(const PeerTransfer& send);
  void release_window(const PeerTransfer& send) noexcept;
  void end(PeerTransfer& send, const Failure& outcome);

  Record& record_of(Key key, Account* account);
  void note_failed_turn(const Half& send, bool is_message);
  void ask_turns(Key key);
  void drop_record(Key key);
  void drop_records() noexcept;

  Session& session_;
  bool mixes_devices_ = false;
  /// Transfers and messages that were posted without a connection. They get their serials with the
  /// next one, when it is known whether their failed turns still count.
  std::array<Matcher, 2> deferred_;
  std::uint64_t last_sent_ = 0;
  std::deque<Unanswered> unanswered_;                             ///< The last serials.
  boost::unordered_flat_map<std::uint64_t, PeerTransfer*> open_;  ///< By serial.
  boost::unordered_flat_map<std::uint64_t, Unpaired> unpaired_;
  std::uint64_t message_bytes_ = 0;
  std::uint64_t eager_bytes_ = 0;  ///< Of the eager sends that have no route yet.

  boost::unordered_flat_map<Key, Record> records_;
  std::uint64_t recorded_turns_ = 0;
  std::uint64_t max_records_ = ~std::uint64_t{0};  ///< What the peer has room for.
};

}  // namespace peerlane::transfer
