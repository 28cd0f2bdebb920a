#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/ownership.hpp"
#include "transfer/peer/connector.hpp"
#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {

/// Another runtime: its session and its connection, under a lock of their own. With an empty name
/// it is this runtime, and carries the messages of one space. Thread-safe.
class Peer : public std::enable_shared_from_this<Peer> {
 public:
  /// The scheduler's lock may be held around it, never within. On release, it has the halves
  /// reported that are over and that no copy touches any more.
  class Lock {
   public:
    /// `reports_here` spares a hop to another thread, for one that holds no other lock.
    enum Reporting { reports_later, reports_here };

    explicit Lock(Peer& peer, Reporting reporting = reports_later);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Peer& peer_;
    const Reporting reporting_;
  };

  /// `space` counts only for this runtime itself.
  static std::shared_ptr<Peer> make(PeerContext& shared, std::string name, std::uint64_t space,
                                    std::uint64_t incarnation_before);

  [[nodiscard]] const std::string& name() const noexcept { return session.peer(); }

  // These may be called under the scheduler's lock, and so send nothing: `flush` must follow.
  /// As `Session::offer`. Throws `not_found` if the peer has been removed.
  void offer(const PeerTransferPtr& half, const Failure& refusal);
  /// For a receive from any peer: false unless this one has a message for it.
  bool offer_if_awaited(const PeerTransferPtr& receive);
  /// Its last gate has opened.
  void ready(PeerTransfer& half);
  void hold_back(PeerTransfer& half);
  /// False if it is over already.
  bool abort(PeerTransfer& half, const Failure& cause);
  /// As `Session::wind_up`, but a silent peer is not waited for. Returns when to give up on it.
  std::optional<Time> wind_up(PeerTransfer& half, const Failure& cause);

  /// Whether a half would meet a partner that is known to wait.
  bool is_awaited(const PeerTransfer& half);
  bool is_responsive();
  /// For people. Empty if the peer is not what holds it back.
  std::string waits_for(const PeerTransfer& half);
  /// Why it is lost, if it is and a half has `waited` at least `peer_timeout` for it.
  Failure loss_behind(std::chrono::nanoseconds waited);
  /// Under the lock.
  [[nodiscard]] PeerInfo info() const;

  /// Sends what the session has to say.
  void flush(Lock::Reporting reporting = Lock::reports_later);
  /// Begins the call of a half. Returns the connection that has prepared it, if there is one.
  std::shared_ptr<Connection> prepare(PeerTransfer& half);
  /// Ends the call of a half that has been offered.
  void commit(const PeerTransferPtr& half, const std::shared_ptr<Connection>& prepared);
  /// Calls `use` under the lock, after the peer's latest frames, and sends what that has to say.
  void attend(const std::function<void(Session&)>& use);
  void forget(std::uint64_t id);
  /// As `Receives::put_back`.
  void put_back(std::uint64_t id, std::string_view bytes, std::uint64_t incarnation);
  // For an exposure that it has asked for.
  void note_open(std::uint64_t exposure);
  void note_withdrawal(std::uint64_t exposure);

  PeerContext& context;
  // Guarded by the lock.
  Session session;
  Connector connector{*this, context};

 private:
  Peer(PeerContext& shared, std::string name, std::uint64_t incarnation_before);

  void flush_locked();

  SpinMutex mutex_;
};

using PeerPtr = std::shared_ptr<Peer>;

/// For a name that is no peer's.
[[noreturn]] void raise_unknown_peer(std::string_view name);

}  // namespace peerlane::transfer
