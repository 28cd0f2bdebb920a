#pragma once

#include <memory>
#include <optional>

#include "transfer/peer/connection.hpp"
#include "transfer/peer/pending_connection.hpp"

namespace peerlane::transfer {

/// Keeps one peer at one connection, whichever side calls, and however often. Guarded by that
/// peer's lock.
class Connector {
 public:
  using PendingPtr = std::shared_ptr<PendingConnection>;

  Connector(Peer& peer, PeerContext& context);

  /// Calls that address, now and after each loss; without one, it waits to be called.
  void set_address(std::optional<net::Url> address);
  /// Takes a socket on which the peer has called.
  void admit(const PendingPtr& pending);
  /// Fails the halves that have waited `peer_timeout` for a lost peer, unless they asked to wait.
  /// A rank is not waited for at all.
  void await_return();
  /// For good, and without an event.
  void close();

  /// Null unless it is connected.
  [[nodiscard]] const std::shared_ptr<Connection>& connection() const noexcept {
    return connection_;
  }
  [[nodiscard]] bool is_responsive() const noexcept {
    return connection_ && !connection_->liveness().is_silent();
  }
  /// Whether it has a connection, or is agreeing on one.
  [[nodiscard]] bool is_engaged() const noexcept { return token_ != 0; }
  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }
  [[nodiscard]] const std::optional<net::Url>& address() const noexcept { return address_; }
  /// Of the last connection, and of the last attempt at one.
  [[nodiscard]] const Failure& loss() const noexcept { return loss_; }
  [[nodiscard]] const Failure& refusal() const noexcept { return refusal_; }
  [[nodiscard]] Time lost_at() const noexcept { return lost_at_; }

 private:
  /// What the two ends are agreeing on.
  struct Negotiation {
    std::uint64_t features = 0;
    std::optional<net::Invitation> invitation;
    std::unique_ptr<net::Channel> channel;
  };

  /// Makes a callback that takes the lock, and runs `step` unless it has been closed.
  template <class Step>
  auto while_open(Step step);
  void dial(std::chrono::milliseconds delay);
  void call(const net::Url& url, std::uint64_t token, const PendingConnection::Introduced& done);
  void redial(std::chrono::milliseconds delay, const Failure& failure);
  void agree(const PendingPtr& pending, bool dialled, const net::Done& done);
  Frame propose(Negotiation& negotiation);
  Frame accept_proposal(const Frame& proposal, Negotiation& negotiation);
  void take_acceptance(const Frame& acceptance, Negotiation& negotiation);
  void connect(PendingConnection& pending, bool dialled, Negotiation& negotiation);
  void open_data_socket(const net::Url& url, std::chrono::milliseconds pause);
  void note_silence(bool is_silent);
  void lose(const Failure& cause);
  /// Whether a rank that a call has failed so is lost.
  [[nodiscard]] bool is_hopeless(const Failure& failure) const;
  [[nodiscard]] bool is_gone() const noexcept;
  void give_up_after(std::chrono::nanoseconds delay);

  Peer& peer_;
  PeerContext& context_;
  std::optional<net::Url> address_;
  std::shared_ptr<Connection> connection_;
  std::uint64_t token_ = 0;  ///< Of the connection, or of the one that is being agreed on.
  bool is_dialling_ = false;
  bool lost_channel_ = false;  ///< The next connection is made without one.
  bool is_awaited_ = false;    ///< Halves wait for it to come back, and their time runs.
  bool is_closed_ = false;
  Failure loss_;
  Failure refusal_;
  Time lost_at_;
  Time added_at_;
};

/// Whether trying to connect again soon cannot help.
inline bool is_refusal(const Failure& failure) { return failure->code() != Errc::peer_lost; }

}  // namespace peerlane::transfer
