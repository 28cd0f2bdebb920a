#pragma once

#include <peerlane/runtime.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "transfer/peer/connection.hpp"
#include "transfer/peer/pending_connection.hpp"

namespace peerlane::transfer {

/// The other runtimes that one knows, and its transfers with them. Thread-safe. It starts no thread
/// before it listens, has a peer or carries a message.
class Peers {
 public:
  /// `pinner` is a GPU's context, if the runtime has one. Throws for options that cannot be.
  Peers(const RuntimeOptions& options, const std::shared_ptr<backend::Context>& pinner);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers() { close(); }

  /// Whether the pools of such a runtime should make memory that peers can map.
  static bool exports(const RuntimeOptions& options) noexcept {
    return !options.name.empty() && options.limits.ipc_mappings > 0;
  }

  /// Once the runtime can work, and before it is shared. Returns the addresses with their ports.
  std::vector<std::string> listen(const std::vector<std::string>& addresses,
                                  ClientHandler clients = {});

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] bool is_self(std::string_view name) const noexcept {
    return name.empty() || name == own_.name;
  }
  void add(std::string_view name, std::string_view address);
  void remove(std::string_view name);
  // `space` is that of this runtime's messages to itself, and else means nothing.
  void forget(std::uint64_t id, std::string_view name, std::uint64_t space);
  void put_back(std::uint64_t id, std::string_view name, std::uint64_t space,
                std::string_view bytes);
  /// As `Hosting::end_space`.
  bool end_space(std::uint64_t space, bool keep_messages);

  /// Whether a half would meet a partner that is known to wait.
  bool is_awaited(const PeerTransfer& half);
  /// Before the first offer: sets `Hub::on_ended`.
  void report_to(std::function<void(std::span<const PeerTransferPtr>)> take) {
    hub_.on_ended = std::move(take);
  }
  /// As `Session::offer`; throws `not_found` for an unknown peer. `ready` or `announce` follows, so
  /// that a send that can start at once crosses in one piece.
  void offer(const PeerTransferPtr& half, const Failure& refusal);
  void ready(PeerTransfer& half);
  void announce(const PeerTransfer& half);
  /// After a call, under no lock. In a flood the caller reads the answers now and then, so that its
  /// halves never leave its cache.
  void help(const PeerTransfer& half);
  /// False if it is over already.
  bool abort(PeerTransfer& half, const Failure& cause);
  /// As `Session::wind_up`, but a silent peer is not waited for. Returns when to give up on it.
  std::optional<Time> wind_up(PeerTransfer& half, const Failure& cause);

  /// Whether a half may soon end without a further call on either side.
  bool is_draining();
  bool is_connected(std::string_view name);
  std::string waits_for(const PeerTransfer& half);
  /// Why the peer of a half is lost, if it is and the half has waited `peer_timeout` for it.
  Failure loss_behind(const PeerTransfer& half, std::chrono::nanoseconds waited);
  std::vector<PeerInfo> list();
  std::vector<WaitingMessages> waiting_messages();
  [[nodiscard]] std::uint64_t refused_logins() const noexcept { return refused_logins_; }
  void add_to(Stats& stats);
  void trim() noexcept {
    hub_.staging->trim();
    hub_.device_staging->trim();
  }

  /// Once every transfer has ended, and no endpoint holds a callback.
  void close();

 private:
  struct Peer {
    [[nodiscard]] bool is_responsive() const noexcept {
      return connection && !connection->liveness().is_silent();
    }

    std::string name;
    bool was_added = false;
    std::optional<net::Url> address{};
    std::shared_ptr<Session> session{};
    std::shared_ptr<Connection> connection{};
    std::uint64_t token = 0;  ///< Of the connection, or of the one that is being agreed on.
    bool is_dialling = false;
    std::uint64_t avoided = 0;  ///< Features that have ended a connection.
    bool lost_channel = false;  ///< The next connection is made without one.
    Failure loss{};             ///< Of the last connection.
    Failure refusal{};          ///< Of the last attempt at one.
    Time lost_at{};
    bool is_awaited = false;  ///< Halves wait for it to come back, and their time runs.
  };
  /// What the two ends are agreeing on.
  struct Negotiation {
    std::uint64_t features = 0;
    std::optional<net::Invitation> invitation;
    std::unique_ptr<net::Channel> channel;
  };
  using PeerPtr = std::shared_ptr<Peer>;
  using PendingPtr = std::shared_ptr<PendingConnection>;

  // All below are called under the mutex.
  net::Network& network();
  void check_open() const;
  void check_address(const net::Url& url) const;
  [[nodiscard]] PeerPtr find(std::string_view name) const;
  [[nodiscard]] PeerPtr known(std::string_view name) const;
  /// This runtime as a peer of its own, which carries the messages of one space.
  Peer& self(std::uint64_t space);
  Peer& known_or_self(std::string_view name, std::uint64_t space) {
    return is_self(name) ? self(space) : *known(name);
  }
  PeerPtr enrol(std::string_view name);
  void make_room();
  void erase(const PeerPtr& peer);
  void flush(Peer& peer);
  void flush_for(const PeerTransfer& half);
  void await_return(const PeerPtr& peer, std::chrono::nanoseconds delay);

  // connecting.cpp
  /// Makes a callback that takes the mutex, and runs `step` unless the peer has been removed.
  template <class Step>
  auto while_known(const PeerPtr& peer, Step step);
  void accept(const Failure& refusal, net::SocketPtr socket);
  void note_refusal(std::string_view caller, const Failure& refusal);
  void admit(const PendingPtr& pending);
  void dial(const PeerPtr& peer, std::chrono::milliseconds delay);
  void call(const PeerPtr& peer, const net::Url& url, std::uint64_t token,
            const PendingConnection::Introduced& done);
  void redial(const PeerPtr& peer, std::chrono::milliseconds delay, const Failure& failure);
  void agree(const PeerPtr& peer, const PendingPtr& pending, bool dialled, const net::Done& done);
  Frame propose(Peer& peer, Negotiation& negotiation);
  Frame accept_proposal(const Peer& peer, const Frame& proposal, Negotiation& negotiation);
  void take_acceptance(Peer& peer, const Frame& acceptance, Negotiation& negotiation);
  void start_ipc();
  void connect(const PeerPtr& peer, PendingConnection& pending, bool dialled,
               Negotiation& negotiation);
  void open_data_socket(const PeerPtr& peer, const net::Url& url, std::chrono::milliseconds pause);
  void note_silence(const PeerPtr& peer, bool is_silent);
  void lose(const PeerPtr& peer, const Failure& cause);

  const Introduction own_;
  const net::Credentials credentials_;
  const std::optional<Tls> tls_;
  const std::uint64_t features_;
  std::string address_;
  ClientHandler clients_;
  Hub hub_;
  std::map<std::string, PeerPtr, std::less<>> peers_;
  std::map<std::uint64_t, Peer> selves_;  ///< By space.
  /// The highest of the peers that are no longer known, so that a name never has one twice.
  std::uint64_t erased_incarnation_ = 0;
  std::atomic<std::uint64_t> refused_logins_{0};
  std::atomic<unsigned> calls_{0};
  unsigned handshakes_ = 0;  ///< Sockets that have called, and have not yet been introduced.
  Time quiet_until_;         ///< For the log of refusals.
  bool closed_ = false;
};

}  // namespace peerlane::transfer
