#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "transfer/peer/peer.hpp"

namespace peerlane::transfer {

/// The directory of a runtime's peers, and the sockets on which they call. Thread-safe. It starts
/// no thread before it listens, has a peer or carries a message.
class Peers {
 public:
  /// `sites` are those of its devices. Throws for options that cannot be.
  Peers(const RuntimeOptions& options, std::span<const device::Site> sites, Worker& callback_thread)
      : context_(options, sites, callback_thread), tls_(options.tls) {}
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers() { close(); }

  /// Before the first offer: sets `PeerContext::on_ended`.
  void report_to(std::function<void(std::span<const PeerTransferPtr>)> take) {
    context_.on_ended = std::move(take);
  }
  /// Before it listens.
  void answer_status_by(std::function<std::string()> status) {
    handlers_.status = std::move(status);
  }
  /// Once the runtime can work, and before it is shared. Returns the addresses with their ports.
  std::vector<std::string> listen(const std::vector<std::string>& addresses,
                                  ClientHandler clients = {});
  /// One more address, at any time. The first must come before `address` is read.
  std::string listen_also(const std::string& address);
  /// Before it listens or has a peer: its peers are the ranks of one job. Each listens already when
  /// it is added. One that is lost, cannot be reached or refuses the call stays lost, and halves
  /// that do not await it fail at once. Sends from all devices take turns in the order of the
  /// calls.
  void expect_ranks() noexcept { context_.has_ranks = true; }
  /// As `PeerContext` has it.
  void trust(const std::string& name, const std::string& secret) { context_.trust(name, secret); }
  Watchers& watchers() noexcept { return context_.watchers; }
  /// As `Runtime::on_peer`. Returns its number among the watchers.
  std::uint64_t subscribe(std::function<void(const PeerInfo&)> callback);
  [[nodiscard]] Exposures& exposures() const noexcept { return *context_.exposures; }
  /// Those whose turn, of a send or of a message, a receive of that id would meet now.
  std::vector<std::string> senders(bool is_message, std::uint64_t id);

  [[nodiscard]] const std::string& name() const noexcept { return context_.own.name; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] bool is_self(std::string_view name) const noexcept {
    return name.empty() || name == context_.own.name;
  }
  void add(std::string_view name, std::string_view address);
  void remove(std::string_view name);
  /// Null if there is none, or it is closed. `space` counts only for this runtime itself.
  PeerPtr find(std::string_view name, std::uint64_t space);
  // These throw `not_found` for an unknown peer.
  void forget(std::uint64_t id, std::string_view name, std::uint64_t space);
  void put_back(std::uint64_t id, const Message& message, std::uint64_t space);
  // For a receive from any peer, under the scheduler's lock.
  [[nodiscard]] bool any_awaits(const PeerTransfer& receive) const {
    return context_.inbox->is_awaited(receive);
  }
  /// Returns the peer whose message it has taken, which must be flushed; or null if it waits.
  PeerPtr offer_to_any(const PeerTransferPtr& receive);
  /// False if it is over already.
  bool abort_any(const PeerTransferPtr& receive, const Failure& cause);
  /// Starts the network's threads, unless it is closed.
  void start();
  /// Between `start` and `close`: runs `task` on one of them, under no lock.
  void post(std::function<void()> task) { context_.network->post(std::move(task)); }
  /// As `Hosting::end_space`.
  bool end_space(std::uint64_t space, bool keep_messages);

  /// Whether a half may soon end without a further call on either side.
  bool is_draining();
  std::vector<PeerInfo> list();
  std::vector<WaitingMessages> waiting_messages();
  [[nodiscard]] std::uint64_t refused_logins() const noexcept { return refused_logins_; }
  void add_to(Stats& stats);
  /// Before the steps of a GPU are used.
  Poller& start_poller() { return context_.poller.start(), context_.poller; }
  /// As `Transports` has it.
  void prepare(Exposure& exposure) const { context_.transports.prepare(exposure); }
  void shed_stages() noexcept { context_.transports.shed(); }
  /// Gives back what is idle. May wait for running kernels.
  void trim();

  /// Once every transfer has ended, and no server holds a callback.
  void close();

 private:
  struct Entry {
    PeerPtr peer;
    bool was_added = false;
  };

  /// Calls `visit(peer, space)` under the lock of each, this runtime's own included.
  template <class Visit>
  void for_each(Visit visit);
  void accept(const Failure& refusal, net::SocketPtr socket);
  // All below are called under the mutex.
  net::Network& network();
  std::string bind(const std::string& address);
  void check_open() const;
  void check_address(const net::Url& url) const;
  void admit(const Connector::PendingPtr& pending);
  void warn_rarely(const std::string& text);
  void note_refusal(std::string_view caller, const Failure& refusal);
  Entry& enrol(std::string_view name);
  void make_room();
  /// Under its lock too. The caller keeps it alive.
  void erase(Peer& peer);

  PeerContext context_;
  const std::optional<Tls> tls_;
  std::string address_;
  Handlers handlers_;
  std::atomic<std::uint64_t> refused_logins_{0};

  SpinMutex mutex_;  ///< Taken inside the scheduler's lock, and around a peer's.
  std::map<std::string, Entry, std::less<>> peers_;
  std::map<std::uint64_t, PeerPtr> selves_;  ///< By space.
  /// The highest of the peers that are no longer known, so that a name never has one twice.
  std::uint64_t erased_incarnation_ = 0;
  unsigned handshakes_ = 0;  ///< Sockets that have called, and have not yet been introduced.
  Time quiet_until_;         ///< For the log of refusals.
  bool closed_ = false;
};

}  // namespace peerlane::transfer
