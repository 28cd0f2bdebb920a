#include "transfer/peer/peers.hpp"

#include <thread>

#include "base/log.hpp"
#include "base/thread.hpp"

namespace peerlane::transfer {

net::Network& Peers::network() {
  // A socket's copies take a core, and the frames get one more.
  if (!context_.network)
    context_.network = net::Network::start(
        std::clamp<unsigned>(usable_cores(), 2,
                             static_cast<unsigned>(context_.limits.peer_connections) + 1),
        tls_);
  return *context_.network;
}

void Peers::check_open() const {
  if (closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
}

void Peers::check_address(const net::Url& url) const {
  if (!url.is_unix() && context_.credentials.secret.empty())
    raise(Errc::invalid_argument,
          "{} is TCP, which needs a `.secret`; give every peer the same long, random one",
          quote(url.text()));
}

std::vector<std::string> Peers::listen(const std::vector<std::string>& addresses,
                                       ClientHandler clients) {
  const std::lock_guard lock(mutex_);
  if (tls_) network();  // So that its files are checked now.
  handlers_.clients = std::move(clients);
  std::vector<std::string> bound;
  bound.reserve(addresses.size());
  for (const std::string& address : addresses) bound.push_back(bind(address));
  return bound;
}

std::string Peers::listen_also(const std::string& address) {
  const std::lock_guard lock(mutex_);
  check_open();
  return bind(address);
}

std::string Peers::bind(const std::string& address) {
  const net::Url url = net::Url::parse(address);
  check_address(url);
  std::string bound = network().listen(url, std::bind_front(&Peers::accept, this)).text();
  if (address_.empty()) address_ = bound;
  if (!handlers_.clients)
    log::info(fmt::format("{} listens at {}", quote(context_.own.name), bound));
  return bound;
}

void Peers::note_refusal(std::string_view caller, const Failure& refusal) {
  if (refusal->code() == Errc::unauthorized) ++refused_logins_;
  if (is_refusal(refusal))
    warn_rarely(fmt::format("a call from {} was refused: {}", caller, refusal->what()));
}

void Peers::warn_rarely(const std::string& text) {
  if (Clock::now() < quiet_until_) return;
  quiet_until_ = Clock::now() + std::chrono::seconds(10);
  log::warning(text);
}

void Peers::accept(const Failure& refusal, net::SocketPtr socket) {
  constexpr unsigned max_handshakes = 512;
  const std::lock_guard lock(mutex_);
  const bool is_short = refusal && refusal->code() == Errc::resource_limit;
  context_.cannot_accept = is_short;
  if (is_short) return warn_rarely(fmt::format("no call can be taken: {}", refusal->what()));
  if (refusal) return note_refusal("this machine", refusal);
  if (closed_ || handshakes_ == max_handshakes) return;
  PendingConnection::begin(
      *context_.network, std::move(socket), false, context_.credentials_for_callers(), context_.own,
      [this](const Failure& failure, const Connector::PendingPtr& pending) {
        const std::lock_guard again(mutex_);
        --handshakes_;
        if (closed_ || !pending) return;
        if (const Failure cause = failure ? failure : attempt([&] { admit(pending); }))
          note_refusal(pending->remote().text(), cause);
      },
      &handlers_);
  ++handshakes_;
}

void Peers::admit(const Connector::PendingPtr& pending) {
  const Introduction& other = pending->other();
  if (other.token != 0 && !peers_.contains(other.name)) return;
  Peer& peer = *enrol(other.name).peer;
  const Peer::Lock lock(peer);
  peer.connector.admit(pending);
}

PeerPtr Peers::find(std::string_view name, std::uint64_t space) {
  const std::lock_guard lock(mutex_);
  if (closed_) return {};
  if (!is_self(name)) {
    const auto found = peers_.find(name);
    return found != peers_.end() ? found->second.peer : nullptr;
  }
  if (const auto found = selves_.find(space); found != selves_.end()) return found->second;
  network();
  return selves_[space] = Peer::make(context_, "", space, 0);
}

void Peers::forget(std::uint64_t id, std::string_view name, std::uint64_t space) {
  // Where there has been no message, there is no reason to start the network.
  if (const std::lock_guard lock(mutex_); is_self(name) && (closed_ || !selves_.contains(space)))
    return;
  const PeerPtr peer = find(name, space);
  peer ? peer->forget(id) : raise_unknown_peer(name);
}

void Peers::put_back(std::uint64_t id, const Message& message, std::uint64_t space) {
  if (const PeerPtr peer = find(message.peer, space))
    return peer->put_back(id, {reinterpret_cast<const char*>(message.data()), message.size()},
                          message.incarnation);
  const std::lock_guard lock(mutex_);
  check_open();
  raise_unknown_peer(message.peer);
}

void Peers::start() {
  const std::lock_guard lock(mutex_);
  if (!closed_) network();
}

PeerPtr Peers::offer_to_any(const PeerTransferPtr& receive) {
  while (PeerPtr peer = context_.inbox->post(receive)) {
    if (peer->offer_if_awaited(receive)) return peer;
  }
  return {};
}

bool Peers::abort_any(const PeerTransferPtr& receive, const Failure& cause) {
  if (!context_.inbox->withdraw(*receive)) return false;
  receive->outcome = cause;
  ++context_.unreported;
  context_.report_later({receive});
  return true;
}

std::uint64_t Peers::subscribe(std::function<void(const PeerInfo&)> callback) {
  Watchers& watchers = context_.watchers;
  const std::lock_guard lock(mutex_);
  check_open();
  const std::uint64_t subscription = watchers.subscribe(std::move(callback));
  for (const auto& [name, entry] : peers_) {
    const Peer::Lock peers_lock(*entry.peer);
    if (!entry.peer->connector.connection()) continue;
    PeerInfo info = entry.peer->info();
    info.state = PeerState::connected;  // Silence is no news.
    watchers.introduce(subscription, info);
  }
  watchers.end_introductions(subscription);
  return subscription;
}

Peers::Entry& Peers::enrol(std::string_view name) {
  if (const auto found = peers_.find(name); found != peers_.end()) return found->second;
  if (is_self(name))
    raise(Errc::invalid_argument,
          "the peer is called {}, as this runtime is; give each its own name", quote(name));
  while (peers_.size() >= context_.limits.peers) make_room();
  const std::string text(name);
  return peers_[text] = {Peer::make(context_, text, 0, erased_incarnation_)};
}

// Of the callers that have gone: the one that went first, and one that left messages only if all
// did. What they have left must not keep a live one out.
void Peers::make_room() {
  const auto is_in_use = [](const Peer& peer) {
    return peer.connector.is_engaged() || !peer.session.is_idle();
  };
  auto weakest = peers_.end();
  std::pair<bool, Time> weakest_claim;
  for (auto entry = peers_.begin(); entry != peers_.end(); ++entry) {
    Peer& peer = *entry->second.peer;
    const Peer::Lock lock(peer);
    if (entry->second.was_added || is_in_use(peer)) continue;
    const std::pair claim(!peer.session.receives.messages.empty(), peer.connector.lost_at());
    if (weakest != peers_.end() && claim >= weakest_claim) continue;
    weakest = entry;
    weakest_claim = claim;
  }
  if (weakest == peers_.end())
    raise(Errc::resource_limit,
          "there are {} peers, which is limits.peers; remove some, or raise it", peers_.size());
  const PeerPtr peer = weakest->second.peer;
  const Peer::Lock lock(*peer);
  if (is_in_use(*peer)) return;  // Since the look above.
  if (!peer->session.receives.messages.empty())
    log::warning(fmt::format(
        "the lost peer {} is dropped with its messages, to make room within limits.peers",
        quote(weakest->first)));
  erase(*peer);
}

void Peers::erase(Peer& peer) {
  erased_incarnation_ = std::max(erased_incarnation_, peer.session.incarnation());
  const bool was_connected = peer.connector.connection() != nullptr;
  const Failure cause =
      make_failure(Errc::peer_lost, "the peer {} was removed", quote(peer.name()));
  peer.connector.close();
  peer.session.disconnect(cause);
  if (was_connected) {
    PeerInfo info = peer.info();
    info.reason = cause->what();
    context_.watchers.note_change(info);
  }
  peers_.erase(peer.name());
}

void Peers::add(std::string_view name, std::string_view address) {
  check_name(context_.own.name);
  check_name(name);
  std::optional<net::Url> url;
  if (!address.empty()) check_address(url.emplace(net::Url::parse(address)));
  if (url && !url->is_unix() && url->port == 0)
    raise(Errc::invalid_argument, "{} has port 0; pass what that runtime's address() gives",
          quote(address));
  if (!url && address_.empty())
    raise(Errc::invalid_argument,
          "the peer has no address, and this runtime does not listen; give one or the other");

  const std::lock_guard lock(mutex_);
  check_open();
  network();
  Entry& entry = enrol(name);
  entry.was_added = true;
  const Peer::Lock peers_lock(*entry.peer);
  entry.peer->connector.set_address(std::move(url));
}

void Peers::remove(std::string_view name) {
  const std::lock_guard lock(mutex_);
  const auto found = peers_.find(name);
  if (found == peers_.end()) raise_unknown_peer(name);
  const PeerPtr peer = found->second.peer;
  const Peer::Lock peers_lock(*peer);
  erase(*peer);
}

bool Peers::end_space(std::uint64_t space, bool keep_messages) {
  const std::lock_guard lock(mutex_);
  const auto found = selves_.find(space);
  if (found == selves_.end()) return false;
  const PeerPtr self = found->second;
  const Peer::Lock own_lock(*self);
  self->session.sends.forget_all();
  self->session.receives.forget_all();
  if (keep_messages && !self->session.receives.messages.empty()) return true;
  selves_.erase(found);
  return false;
}

bool Peers::is_draining() {
  const std::lock_guard lock(mutex_);
  const auto drains = [](const auto& entry) {
    Peer& peer = *entry.second.peer;
    const Peer::Lock peers_lock(peer);
    return peer.connector.is_responsive() && peer.session.is_draining();
  };
  // In this order, since a half that ends meanwhile passes from the first to the second.
  return std::ranges::any_of(peers_, drains) || context_.unreported > 0;
}

std::vector<PeerInfo> Peers::list() {
  const std::lock_guard lock(mutex_);
  std::vector<PeerInfo> all;
  for (const auto& [name, entry] : peers_) {
    const Peer::Lock peers_lock(*entry.peer);
    all.push_back(entry.peer->info());
  }
  return all;
}

template <class Visit>
void Peers::for_each(Visit visit) {
  const std::lock_guard lock(mutex_);
  const auto locked = [&](Peer& peer, std::uint64_t space) {
    const Peer::Lock peers_lock(peer);
    visit(peer, space);
  };
  for (const auto& [space, self] : selves_) locked(*self, space);
  for (const auto& [name, entry] : peers_) locked(*entry.peer, 0);
}

std::vector<std::string> Peers::senders(bool is_message, std::uint64_t id) {
  PeerTransfer receive;
  receive.side = Side::receive;
  receive.id = id;
  receive.is_message = is_message;
  std::vector<std::string> all;
  for_each([&](const Peer& peer, std::uint64_t) {
    if (peer.session.receives.is_awaited(receive)) all.push_back(peer.name());
  });
  return all;
}

std::vector<WaitingMessages> Peers::waiting_messages() {
  std::vector<WaitingMessages> all;
  for_each([&](const Peer& peer, std::uint64_t space) {
    peer.session.receives.messages.list(space, all);
  });
  return all;
}

void Peers::add_to(Stats& stats) {
  context_.transports.add_to(stats);
  for_each([&](const Peer& peer, std::uint64_t) {
    stats.failed_turns += peer.session.failed_turns();
    stats.connected_peers += peer.connector.connection() ? 1U : 0U;
  });
}

void Peers::trim() {
  for_each([](const Peer& peer, std::uint64_t) {
    if (peer.connector.connection()) peer.connector.connection()->trim();
  });
  context_.transports.trim();
}

// The last frames tell peers how their halves have ended, so they get a moment to leave.
void Peers::close() {
  using namespace std::chrono_literals;
  if (const std::lock_guard lock(mutex_); std::exchange(closed_, true)) return;
  for (const Time end = Clock::now() + 200ms; Clock::now() < end;
       std::this_thread::sleep_for(100us)) {
    bool are_flushed = true;
    for_each([&](const Peer& peer, std::uint64_t) {
      are_flushed &= !peer.connector.connection() || peer.connector.connection()->is_flushed();
    });
    if (are_flushed) break;
  }
  for_each([](Peer& peer, std::uint64_t) { peer.connector.close(); });
  {
    const std::lock_guard lock(mutex_);
    peers_.clear();
  }
  context_.stop();
}

}  // namespace peerlane::transfer
