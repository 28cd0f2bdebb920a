// The directory of peers, and the way of exchanges to their sessions.
#include "transfer/peers/peers.hpp"

#include <cstring>
#include <thread>

#include "base/thread.hpp"

namespace peerlane::transfer {
namespace {

using namespace std::chrono_literals;

void check_name(std::string_view name) {
  if (name.empty() || name.size() > Frame::longest_name)
    raise(
        Errc::invalid_argument,
        "a name has {} bytes; a runtime with peers, and each of those, needs a `.name` of 1 to {}",
        name.size(), Frame::longest_name);
}

Introduction introduction_of(const RuntimeOptions& options) {
  if (!options.name.empty() || !options.listen.empty()) check_name(options.name);
  if (options.peer_timeout < 10ms)
    raise(Errc::invalid_argument, "peer_timeout is {} ns; give 10 ms or more",
          options.peer_timeout.count());
  if (const std::uint64_t lanes = options.limits.peer_connections;
      lanes == 0 || lanes > Connection::most_lanes)
    raise(Errc::invalid_argument, "limits.peer_connections is {}; give 1 to {}", lanes,
          Connection::most_lanes);
  const auto timeout = std::chrono::floor<std::chrono::milliseconds>(
      std::min<std::chrono::nanoseconds>(options.peer_timeout, 1000h));
  return {options.name, Connection::chunk_bytes(options.limits), timeout};
}

// UCX does not encrypt.
std::uint64_t features_of(const RuntimeOptions& options) {
  std::uint64_t features = Peers::exports(options) ? Frame::ipc : std::uint64_t{0};
  if (!net::Fabric::is_built() || options.tls || options.name.empty()) return features;
  return features | Frame::ucx | (net::Fabric::has_rdma_device() ? Frame::rdma : std::uint64_t{0});
}

}  // namespace

Peers::Peers(const RuntimeOptions& options, const std::shared_ptr<backend::Context>& pinner)
    : own_(introduction_of(options)),
      credentials_{options.secret, options.tls.has_value()},
      tls_(options.tls),
      features_(features_of(options)),
      hub_(options.limits, pinner),
      self_{.name = {}, .session = std::make_shared<Session>(hub_, "")} {}

net::Network& Peers::network() {
  // A socket's copies take a core, and the frames get one more.
  if (!hub_.network)
    hub_.network = net::Network::start(
        std::clamp<unsigned>(usable_cores(), 2,
                             static_cast<unsigned>(hub_.limits.peer_connections) + 1),
        tls_);
  return *hub_.network;
}

void Peers::check_open() const {
  if (closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
}

void Peers::check_address(const net::Url& url) const {
  if (!url.is_unix() && credentials_.secret.empty())
    raise(Errc::invalid_argument,
          "{} is TCP, which needs a `.secret`; give every peer the same long, random one",
          quote(url.text()));
}

std::vector<std::string> Peers::listen(const std::vector<std::string>& addresses,
                                       Visitors visitors) {
  const std::lock_guard lock(hub_.mutex);
  if (tls_) network();  // So that its files are checked now.
  visitors_ = std::move(visitors);
  std::vector<std::string> bound;
  for (const std::string& address : addresses) {
    const net::Url url = net::Url::parse(address);
    check_address(url);
    bound.push_back(
        network().listen(url, [this](net::SocketPtr socket) { accept(std::move(socket)); }).text());
    address_ = bound.front();
  }
  return bound;
}

Peers::PeerPtr Peers::find(std::string_view name) const {
  const auto found = peers_.find(name);
  return found != peers_.end() ? found->second : nullptr;
}

Peers::PeerPtr Peers::known(std::string_view name) const {
  if (PeerPtr peer = find(name)) return peer;
  raise(Errc::not_found,
        "this runtime has no peer {}; call add_peer() first, or leave the peer empty to mean this "
        "runtime",
        quote(name));
}

Peers::PeerPtr Peers::enrol(std::string_view name) {
  if (PeerPtr peer = find(name)) return peer;
  if (is_self(name))
    raise(Errc::invalid_argument,
          "the peer is called {}, as this runtime is; give each its own name", quote(name));
  if (peers_.size() >= hub_.limits.peers) {
    std::erase_if(peers_, [](const auto& entry) {
      return !entry.second->was_added && entry.second->token == 0 &&
             entry.second->session->is_idle();
    });
  }
  if (peers_.size() >= hub_.limits.peers)
    raise(Errc::resource_limit,
          "there are {} peers, which is limits.peers; remove some, or raise it", peers_.size());
  const std::string text(name);
  return peers_[text] = std::make_shared<Peer>(
             Peer{.name = text, .session = std::make_shared<Session>(hub_, text)});
}

void Peers::add(std::string_view name, std::string_view address) {
  check_name(own_.name);
  check_name(name);
  std::optional<net::Url> url;
  if (!address.empty()) check_address(url.emplace(net::Url::parse(address)));
  if (url && !url->is_unix() && url->port == 0)
    raise(Errc::invalid_argument, "{} has port 0; pass what that runtime's address() gives",
          quote(address));
  if (!url && address_.empty())
    raise(Errc::invalid_argument,
          "the peer has no address, and this runtime does not listen; give one or the other");

  const std::lock_guard lock(hub_.mutex);
  check_open();
  network();
  const PeerPtr peer = enrol(name);
  peer->was_added = true;
  peer->address = std::move(url);
  peer->loss = nullptr;
  dial(peer, 0ms);
}

void Peers::remove(std::string_view name) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = known(name);
  peers_.erase(peer->name);
  if (peer->connection) std::exchange(peer->connection, {})->close();
  peer->session->lose(make_failure(Errc::peer_lost, "the peer {} was removed", quote(name)));
}

void Peers::forget(std::uint64_t id, std::string_view name) {
  const std::lock_guard lock(hub_.mutex);
  Peer& peer = known_or_self(name);
  peer.session->forget(id);
  flush(peer);
}

bool Peers::is_awaited(const Exchange& half) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(half.peer);
  return (peer ? *peer : self_).session->is_awaited(half);
}

bool Peers::is_draining() {
  const std::lock_guard lock(hub_.mutex);
  return hub_.draining > 0 || hub_.has_unreported() ||
         std::any_of(peers_.begin(), peers_.end(), [](const auto& entry) {
           return entry.second->connection && entry.second->session->awaits_answer();
         });
}

bool Peers::is_connected(std::string_view name) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(name);
  return peer && peer->connection;
}

void Peers::offer(const ExchangePtr& half, const Failure& refusal) {
  const std::lock_guard lock(hub_.mutex);
  network();
  const PeerPtr other = is_self(half->peer) ? nullptr : known(half->peer);
  Peer& peer = other ? *other : self_;
  if (peer.former && peer.former->has_message_for(*half)) return peer.former->offer(half, refusal);
  const bool is_first = !peer.session->is_used();
  peer.session->offer(half, refusal);
  if (peer.loss && !peer.connection && is_first) await_return(other);
}

void Peers::announce(const Exchange& half) {
  const std::lock_guard lock(hub_.mutex);
  flush_for(half);
}

void Peers::help(const Exchange& half) {
  if (calls_.fetch_add(1, std::memory_order_relaxed) % 8 != 0) return;
  std::unique_lock lock(hub_.mutex);
  const PeerPtr peer = hub_.draining >= Poller::flood ? find(half.peer) : nullptr;
  const std::shared_ptr<Connection> connection = peer ? peer->connection : nullptr;
  lock.unlock();
  if (connection && connection->has_channel()) connection->tend();
}

void Peers::flush_for(const Exchange& half) {
  if (is_self(half.peer)) return flush(self_);
  if (const auto found = peers_.find(half.peer); found != peers_.end()) flush(*found->second);
}

void Peers::ready(Exchange& half) {
  const std::lock_guard lock(hub_.mutex);
  if (half.session != nullptr && !half.is_message) half.session->ready(half);
  flush_for(half);
}

bool Peers::abort(Exchange& half, const Failure& cause) {
  const std::lock_guard lock(hub_.mutex);
  if (half.session == nullptr) return false;
  half.session->abort(half, cause);
  flush_for(half);
  return true;
}

void Peers::flush(Peer& peer) {
  std::string& outbox = peer.session->outbox;
  if (&peer == &self_) {
    for (std::size_t at = 0; at < outbox.size();) {
      Frame frame;
      outbox.copy(frame.bytes().data(), sizeof frame, at);
      const std::string body = outbox.substr(at + sizeof frame, frame.length);
      at += sizeof frame + frame.length;
      if (const Failure failure = attempt([&] { peer.session->handle(frame, body); }))
        return renew(peer, failure);
    }
    return outbox.clear();
  }
  if (peer.connection) peer.connection->flush();
  // Live halves and messages have limits of their own. This much more is what failed ones have
  // left.
  const Limits& limits = hub_.limits;
  if (outbox.size() / 256 <= std::max({limits.pending_operations, limits.message_bytes / 64,
                                       limits.staging_bytes / 64, std::uint64_t{1} << 16}))
    return;
  const Failure full =
      make_failure(Errc::peer_lost, "{} has not taken {} bytes of frames; check that it runs",
                   quote(peer.name), outbox.size());
  peer.connection ? peer.connection->fail_soon(full) : renew(peer, full);
}

void Peers::renew(Peer& peer, const Failure& cause) {
  peer.session->lose(cause);
  peer.session = std::make_shared<Session>(hub_, peer.name);
}

// A peer that restarts is back soon, and those that wait for a dead one should hear of it soon.
void Peers::await_return(const PeerPtr& peer) {
  hub_.network->after(own_.peer_timeout, [this, peer, session = std::weak_ptr(peer->session)] {
    const std::lock_guard lock(hub_.mutex);
    if (peer->loss && !peer->connection && peer->session == session.lock())
      renew(*peer, peer->loss);
  });
}

std::string Peers::waits_for(const Exchange& half) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(half.peer);
  const std::string name = is_self(half.peer) ? "this runtime" : quote(half.peer);
  if (peer && !peer->connection)
    return fmt::format("a connection with {}{}", name,
                       peer->refusal ? fmt::format(" [{}]", peer->refusal->what()) : "");
  if (half.is_message)
    return half.side == Side::send ? name
                                   : fmt::format("a message of id {} from {}", half.id, name);
  if (!half.is_paired)
    return fmt::format("a {} of id {} on {}", name_of(opposite(half.side)), half.id, name);
  return half.is_ready ? fmt::format("its partner on {}, or the network", name) : "";
}

std::vector<PeerState> Peers::list() {
  const std::lock_guard lock(hub_.mutex);
  std::vector<PeerState> all;
  for (const auto& [name, peer] : peers_) {
    const Failure& trouble = peer->refusal ? peer->refusal : peer->loss;
    all.push_back({name, peer->address ? peer->address->text() : "", peer->connection != nullptr,
                   trouble && !peer->connection ? trouble->what() : ""});
  }
  return all;
}

void Peers::add_to(Stats& stats) {
  const std::lock_guard lock(hub_.mutex);
  if (hub_.ipc) stats.ipc_mappings = hub_.ipc->mappings;
  stats.failed_turns += self_.session->failed_turns();
  for (const auto& [name, peer] : peers_) {
    stats.failed_turns += peer->session->failed_turns();
    stats.connected_peers += peer->connection ? 1U : 0U;
  }
}

// The last frames tell peers how their halves have ended, so they get a moment to leave.
void Peers::close() {
  std::unique_lock lock(hub_.mutex);
  if (std::exchange(closed_, true) || !hub_.network) return;
  const auto is_flushed = [](const auto& entry) {
    return !entry.second->connection || entry.second->connection->is_flushed();
  };
  for (const Time end = Clock::now() + 200ms;
       !std::all_of(peers_.begin(), peers_.end(), is_flushed) && Clock::now() < end;) {
    lock.unlock();
    std::this_thread::sleep_for(100us);
    lock.lock();
  }
  for (const auto& [name, peer] : std::exchange(peers_, {})) {
    if (peer->connection) std::exchange(peer->connection, {})->close();
  }
  lock.unlock();
  hub_.network->stop();
  // In this order, what each has kept goes to those after it.
  hub_.fabric.reset();
  hub_.fabric_probe.reset();
  if (hub_.ipc) {
    hub_.ipc->poller.stop();
    hub_.ipc->mapper.stop();
    hub_.ipc->unmapper.stop();
  }
  hub_.report_ended();
  hub_.network.reset();
  trim();
}

}  // namespace peerlane::transfer
