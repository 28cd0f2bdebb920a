#pragma once

#include <boost/unordered/unordered_flat_set.hpp>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "transfer/matcher.hpp"
#include "transfer/peer/client_handler.hpp"
#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// Holds one peer's messages until they are received, and the `receive_message`s that wait for
/// them. A receive that fails leaves no turn. Guarded by its peer's lock.
class Messages {
 public:
  Messages(Session& session, Account& peers_account);
  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;
  ~Messages();

  // As `Session` has them.
  void offer(const PeerTransferPtr& receive, const Failure& refusal);
  void forget(std::uint64_t id);
  void forget_all();
  /// For a receive that is about to fail.
  void leave(PeerTransfer& receive) {
    if (receive.is_linked()) turns_.leave(receive);
  }

  /// A `message` that has the next serial.
  void take(const Frame& frame, std::string_view body);
  /// Makes those bytes the next message of `id`.
  void put_back(std::uint64_t id, std::string_view bytes, std::uint64_t incarnation);

  [[nodiscard]] bool is_awaited(const Half& receive) const { return turns_.is_awaited(receive); }
  /// Of the peer's sends.
  [[nodiscard]] std::uint64_t failed_turns(std::uint64_t id) const {
    return turns_.failed_turns(Side::send, id);
  }
  [[nodiscard]] bool empty() const noexcept { return kept_.empty(); }
  /// Appends one entry for each id.
  void list(std::uint64_t space, std::vector<WaitingMessages>& all) const;

 private:
  /// It counts against its sender for as long as it lasts.
  struct Message : Half {
    Message(std::string_view text, Account& from);
    Message(const Message&) = delete;
    Message& operator=(const Message&) = delete;
    ~Message();

    const std::string bytes;
    const std::shared_ptr<Account> sender;
    std::uint64_t incarnation = 0;
    std::list<Message>::iterator place{};
  };

  void take_turn(const PeerTransferPtr& receive);
  /// After the messages of `id` have changed: gives them to the receives from any peer that wait,
  /// and lets the inbox know whether some are left.
  void tell_inbox(std::uint64_t id);
  void pair_or_keep(const Frame& frame, std::string_view body);
  Message& keep(std::uint64_t id, std::string_view bytes, Account& sender);
  void deliver(Message& message, PeerTransfer& receive);

  Session& session_;
  Account& peers_account_;
  std::list<Message> kept_;
  boost::unordered_flat_set<std::uint64_t> in_inbox_;  ///< The ids that it knows of.
  Matcher turns_;
};

}  // namespace peerlane::transfer
