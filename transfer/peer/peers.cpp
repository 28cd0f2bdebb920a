// The directory of peers, and the way of transfers to their sessions.
#include "transfer/peer/peers.hpp"

#include <cstring>
#include <thread>

#include "base/log.hpp"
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
  if (const std::uint64_t sockets = options.limits.peer_connections;
      sockets == 0 || sockets > Connection::max_data_sockets)
    raise(Errc::invalid_argument, "limits.peer_connections is {}; give 1 to {}", sockets,
          Connection::max_data_sockets);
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
      credentials_(options.secret, options.tls.has_value()),
      tls_(options.tls),
      features_(features_of(options)),
      hub_(options.name, options.limits, pinner) {}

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
                                       ClientHandler clients) {
  const std::lock_guard lock(hub_.mutex);
  if (tls_) network();  // So that its files are checked now.
  clients_ = std::move(clients);
  std::vector<std::string> bound;
  for (const std::string& address : addresses) {
    const net::Url url = net::Url::parse(address);
    check_address(url);
    bound.push_back(network().listen(url, std::bind_front(&Peers::accept, this)).text());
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
  if (peers_.size() >= hub_.limits.peers) make_room();
  const std::string text(name);
  return peers_[text] = std::make_shared<Peer>(Peer{
             .name = text, .session = std::make_shared<Session>(hub_, text, erased_incarnation_)});
}

// Of the callers that have gone: the one that went first, and one that left messages only if all
// did. What they have left must not keep a live one out.
void Peers::make_room() {
  const auto claim = [](const Peer& peer) {
    return std::pair(peer.session->receives.message_count() > 0, peer.lost_at);
  };
  PeerPtr weakest;
  for (const auto& [name, peer] : peers_) {
    if (peer->was_added || peer->token != 0 || !peer->session->is_idle()) continue;
    if (!weakest || claim(*peer) < claim(*weakest)) weakest = peer;
  }
  if (!weakest)
    raise(Errc::resource_limit,
          "there are {} peers, which is limits.peers; remove some, or raise it", peers_.size());
  if (const std::size_t messages = weakest->session->receives.message_count(); messages > 0)
    log::warning(fmt::format(
        "the lost peer {} is dropped with its {} messages, to make room within limits.peers",
        quote(weakest->name), messages));
  erase(weakest);
}

void Peers::erase(const PeerPtr& peer) {
  erased_incarnation_ = std::max(erased_incarnation_, peer->session->incarnation());
  peers_.erase(peer->name);
}

Peers::Peer& Peers::self(std::uint64_t space) {
  Peer& peer = selves_[space];
  if (!peer.session) {
    peer.session = std::make_shared<Session>(hub_, "");
    peer.session->connect(peer.session->resumption(), 1, false);
  }
  return peer;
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
  erase(peer);
  if (peer->connection) std::exchange(peer->connection, {})->close();
  peer->session->disconnect(make_failure(Errc::peer_lost, "the peer {} was removed", quote(name)));
}

void Peers::forget(std::uint64_t id, std::string_view name, std::uint64_t space) {
  const std::lock_guard lock(hub_.mutex);
  Peer& peer = known_or_self(name, space);
  peer.session->forget(id);
  flush(peer);
}

void Peers::put_back(std::uint64_t id, std::string_view name, std::uint64_t space,
                     std::string_view bytes) {
  const std::lock_guard lock(hub_.mutex);
  check_open();
  if (bytes.size() > Frame::longest_message)
    raise(Errc::invalid_argument, "{} bytes were never a message", bytes.size());
  known_or_self(name, space).session->receives.put_back(id, bytes);
}

bool Peers::end_space(std::uint64_t space, bool keep_messages) {
  const std::lock_guard lock(hub_.mutex);
  const auto found = selves_.find(space);
  if (found == selves_.end()) return false;
  Session& session = *found->second.session;
  if (!keep_messages || session.receives.message_count() == 0) {
    selves_.erase(found);
    return false;
  }
  session.sends.forget_all();
  session.receives.forget_all();
  return true;
}

bool Peers::is_awaited(const PeerTransfer& half) {
  const std::lock_guard lock(hub_.mutex);
  return half.side == Side::receive && (is_self(half.peer) || find(half.peer)) &&
         known_or_self(half.peer, half.space).session->receives.is_awaited(half);
}

bool Peers::is_draining() {
  const std::lock_guard lock(hub_.mutex);
  return hub_.has_unreported() || std::any_of(peers_.begin(), peers_.end(), [](const auto& entry) {
           return entry.second->is_responsive() && entry.second->session->is_draining();
         });
}

bool Peers::is_connected(std::string_view name) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(name);
  return peer && peer->is_responsive();
}

void Peers::offer(const PeerTransferPtr& half, const Failure& refusal) {
  const std::lock_guard lock(hub_.mutex);
  network();
  if (is_self(half->peer)) return self(half->space).session->offer(half, refusal);
  const PeerPtr peer = known(half->peer);
  peer->session->offer(half, refusal);
  if (peer->loss && !peer->connection && !half->awaits_lost_peer)
    await_return(peer, own_.peer_timeout);
}

void Peers::announce(const PeerTransfer& half) {
  const std::lock_guard lock(hub_.mutex);
  flush_for(half);
}

void Peers::help(const PeerTransfer& half) {
  if (calls_.fetch_add(1, std::memory_order_relaxed) % 8 != 0) return;
  std::unique_lock lock(hub_.mutex);
  const PeerPtr peer = hub_.draining >= Poller::flood ? find(half.peer) : nullptr;
  const std::shared_ptr<Connection> connection = peer ? peer->connection : nullptr;
  lock.unlock();
  if (connection && connection->has_channel()) connection->tend();
}

void Peers::flush_for(const PeerTransfer& half) {
  if (is_self(half.peer)) {
    if (const auto found = selves_.find(half.space); found != selves_.end()) flush(found->second);
    return;
  }
  if (const auto found = peers_.find(half.peer); found != peers_.end()) flush(*found->second);
}

void Peers::ready(PeerTransfer& half) {
  const std::lock_guard lock(hub_.mutex);
  if (half.session != nullptr && !half.is_message) half.session->ready(half);
  flush_for(half);
}

bool Peers::abort(PeerTransfer& half, const Failure& cause) {
  const std::lock_guard lock(hub_.mutex);
  if (half.session == nullptr) return false;
  half.session->abort(half, cause);
  flush_for(half);
  return true;
}

std::optional<Time> Peers::wind_up(PeerTransfer& half, const Failure& cause) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(half.peer);
  if (half.session == nullptr || !peer || !peer->is_responsive() ||
      !half.session->wind_up(half, cause))
    return {};
  flush(*peer);
  return Clock::now() + own_.peer_timeout;
}

void Peers::flush(Peer& peer) {
  std::string& outbox = peer.session->outbox;
  if (peer.name.empty()) {
    for (std::size_t at = 0; at < outbox.size();) {
      Frame frame;
      outbox.copy(frame.bytes().data(), sizeof frame, at);
      const std::string body = outbox.substr(at + sizeof frame, frame.length);
      at += sizeof frame + frame.length;
      peer.session->handle(frame, body);
    }
    return outbox.clear();
  }
  if (!peer.connection) return;
  peer.connection->flush();
  // Live halves and messages have limits of their own. This much more is what failed ones have
  // left.
  const Limits& limits = hub_.limits;
  if (outbox.size() / 256 <= std::max({limits.pending_operations, limits.message_bytes / 64,
                                       limits.staging_bytes / 64, std::uint64_t{1} << 16}))
    return;
  peer.connection->fail_soon(make_failure(Errc::peer_lost,
                                          "{} has not taken {} bytes of frames; check that it runs",
                                          quote(peer.name), outbox.size()));
}

// Those that wait for a dead peer should hear of it soon, unless they have asked to wait.
void Peers::await_return(const PeerPtr& peer, std::chrono::nanoseconds delay) {
  if (std::exchange(peer->is_awaited, true)) return;
  hub_.network->after(delay, [this, peer, lost_at = peer->lost_at] {
    const std::lock_guard lock(hub_.mutex);
    if (peer->lost_at != lost_at) return;
    peer->is_awaited = false;
    if (!peer->loss || peer->connection) return;
    const Time due = Clock::now() - own_.peer_timeout;
    // Each look passes over all halves, so it takes those of a tenth of the timeout together.
    if (const Time next = peer->session->give_up_to(due, peer->loss); next != never)
      await_return(peer, std::max<std::chrono::nanoseconds>(
                             next - due, std::chrono::nanoseconds(own_.peer_timeout) / 10));
  });
}

std::string Peers::waits_for(const PeerTransfer& half) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(half.peer);
  const std::string name = is_self(half.peer) ? "this runtime" : quote(half.peer);
  if (peer && !peer->connection)
    return fmt::format("a connection with {}{}", name,
                       peer->refusal ? fmt::format(" [{}]", peer->refusal->what()) : "");
  if (peer && !peer->is_responsive())
    return fmt::format("{}, which is silent and may be paused", name);
  if (half.is_message)
    return half.side == Side::send ? name
                                   : fmt::format("a message of id {} from {}", half.id, name);
  if (!half.is_paired)
    return fmt::format("a {} of id {} on {}", name_of(opposite(half.side)), half.id, name);
  return half.is_ready ? fmt::format("its partner on {}, or the network", name) : "";
}

Failure Peers::loss_behind(const PeerTransfer& half, std::chrono::nanoseconds waited) {
  const std::lock_guard lock(hub_.mutex);
  const PeerPtr peer = find(half.peer);
  return peer && !peer->connection && waited >= own_.peer_timeout ? peer->loss : nullptr;
}

std::vector<PeerInfo> Peers::list() {
  const std::lock_guard lock(hub_.mutex);
  std::vector<PeerInfo> all;
  for (const auto& [name, peer] : peers_) {
    PeerInfo& info =
        all.emplace_back(PeerInfo{.name = name,
                                  .incarnation = peer->session->incarnation(),
                                  .address = peer->address ? peer->address->text() : ""});
    if (peer->connection) {
      info.state = peer->is_responsive() ? PeerState::connected : PeerState::silent;
      info.route = peer->connection->route();
      continue;
    }
    if (info.incarnation != 0) info.state = PeerState::lost;
    if (const Failure& reason = peer->refusal ? peer->refusal : peer->loss)
      info.reason = reason->what();
  }
  return all;
}

std::vector<WaitingMessages> Peers::waiting_messages() {
  const std::lock_guard lock(hub_.mutex);
  std::vector<WaitingMessages> all;
  for (const auto& [space, own] : selves_) own.session->receives.list_messages(space, all);
  for (const auto& [name, peer] : peers_) peer->session->receives.list_messages(0, all);
  return all;
}

void Peers::add_to(Stats& stats) {
  const std::lock_guard lock(hub_.mutex);
  if (hub_.ipc) stats.ipc_mappings = hub_.ipc->mappings;
  for (const auto& [space, own] : selves_) stats.failed_turns += own.session->failed_turns();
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
