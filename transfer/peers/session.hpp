#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <set>
#include <string>
#include <vector>

#include "transfer/matcher.hpp"
#include "transfer/peers/frame.hpp"
#include "transfer/peers/hub.hpp"

namespace peerlane::transfer {

/// The pairing of one connection, which may not have been made yet. It knows no socket and moves no
/// data. Guarded by the hub's mutex.
///
/// A send is offered to the other side at its call. The receiving side alone pairs halves and keeps
/// turns, so the two can never disagree.
class Session {
 public:
  Session(Hub& hub, std::string peer);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() = default;

  // From this side.
  /// Takes the half's turn; with a `refusal`, only that. Throws, and takes none, as `Matcher` does.
  void offer(const ExchangePtr& half, const Failure& refusal);
  void ready(Exchange& half);
  /// Ends it, and its partner too. Does nothing if it is over.
  void abort(Exchange& half, const Failure& cause);
  void abort_all(const Failure& cause);
  void forget(std::uint64_t id);
  /// Ends all halves. Afterwards it only hands out the messages that it has.
  void lose(const Failure& cause);

  // From its connection.
  /// From now on a ready send says where its bytes lie, and a receive waits for that.
  void share_sources();
  /// Gives an `undecided` receive its passage, or fails it if another route was insisted on.
  void go(Exchange& receive, Why why);
  /// All its bytes are in place, from copies that the sender took.
  void landed(Exchange& receive);
  /// The same from the sender's own memory, which that must yet say that it has held.
  void pulled(Exchange& receive);
  void say(Frame frame, std::string_view body = {});
  void say_failure(Frame frame, const Failure& cause);

  // From the other side. These throw `peer_lost` if that breaks the protocol.
  /// Any frame that is about pairing.
  void handle(const Frame& frame, std::string_view body);
  /// The receive that a chunk is for, which came by `route`; null if it is over.
  ExchangePtr receive_of(std::uint64_t serial, Route route);
  /// Null if it is over.
  [[nodiscard]] const Exchange* ready_send(std::uint64_t serial) const;

  [[nodiscard]] const std::string& peer() const noexcept { return peer_; }
  [[nodiscard]] bool is_idle() const noexcept { return open_.empty(); }
  /// Whether the other side has yet to say what became of an offer.
  [[nodiscard]] bool awaits_answer() const noexcept { return last_answered_ < last_sent_; }
  /// Whether a half of this side has taken a turn in it.
  [[nodiscard]] bool is_used() const noexcept { return used_; }
  [[nodiscard]] bool has_message_for(const Exchange& half) const {
    return half.is_message && half.side == Side::receive && messages_.is_awaited(half);
  }
  [[nodiscard]] bool is_awaited(const Exchange& half) const {
    return half.side == Side::receive &&
           (half.is_message ? messages_ : transfers_).is_awaited(half);
  }
  [[nodiscard]] std::uint64_t failed_turns() const noexcept {
    return transfers_.failed_turns() + messages_.failed_turns();
  }

  /// Frames for the other side, each with its body. The connection takes them.
  std::string outbox;
  /// Sends that are ready on both sides. The connection takes them too.
  std::vector<ExchangePtr> cleared;
  /// And receives that are ready, and paired, for a passage.
  std::vector<ExchangePtr> undecided;

 private:
  /// A send of the other side's.
  struct Offer : Half {
    std::uint64_t serial = 0;
    bool is_message = false;
    bool is_set = false;  ///< Its send is ready.
    Source source;
    std::string message;
    ExchangePtr receive;
  };
  /// Of one id, the sends that are not known to be paired.
  struct Unpaired {
    std::size_t device = 0;
    std::uint64_t count = 0;
  };

  Matcher& matcher_for(bool is_message) noexcept { return is_message ? messages_ : transfers_; }
  void say_source(const Exchange& send);
  [[nodiscard]] Failure failure_in(const Frame& frame, std::string_view body) const;
  void offer_send(const ExchangePtr& send, Failure refusal);
  void offer_receive(const ExchangePtr& receive, const Failure& refusal);
  void take_offer(const Frame& frame, std::string_view body);
  void take_source(const Frame& frame, std::string_view body);
  void take_holding(const Frame& frame);
  void take_answer(const Frame& frame, std::string_view body);
  void take_withdrawal(const Frame& frame, std::string_view body);
  void pair(Offer& offer, Exchange& receive);
  void refuse(Offer& offer, const Failure& cause);
  void drop(Offer& offer);
  void set_paired(Exchange& half);
  void set_passage(Exchange& half, const Passage& passage);
  void clear(Exchange& half);
  void begin(Exchange& half);
  void uncount(const Exchange& send);
  void end(Exchange& half, const Failure& outcome);

  Hub& hub_;
  const std::string peer_;
  bool used_ = false;
  bool shares_sources_ = false;
  std::set<std::tuple<Side, std::size_t, const char*>> logged_;  ///< Fallbacks, by device.
  boost::unordered_flat_set<ExchangePtr, std::hash<ExchangePtr>> open_;

  std::uint64_t last_sent_ = 0;
  std::uint64_t last_answered_ = 0;
  boost::unordered_flat_map<std::uint64_t, Exchange*> sends_;  ///< By serial.
  boost::unordered_flat_map<std::uint64_t, Unpaired> unpaired_;
  std::uint64_t sent_message_bytes_ = 0;

  std::uint64_t last_offered_ = 0;
  boost::unordered_flat_map<std::uint64_t, std::unique_ptr<Offer>> offers_;  ///< By serial.
  std::uint64_t kept_message_bytes_ = 0;
  Matcher transfers_;
  Matcher messages_;
};

}  // namespace peerlane::transfer
