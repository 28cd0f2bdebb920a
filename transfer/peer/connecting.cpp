// How peers come to have one connection, whichever calls, and however often.
#include "base/log.hpp"
#include "net/crypto.hpp"
#include "transfer/peer/peers.hpp"

namespace peerlane::transfer {
namespace {

constexpr unsigned max_handshakes = 512;
constexpr std::chrono::milliseconds longest_pause{500};

/// Whether trying again soon cannot help.
bool is_refusal(const Failure& failure) { return failure->code() != Errc::peer_lost; }

}  // namespace

template <class Step>
auto Peers::while_known(const PeerPtr& peer, Step step) {
  return [this, peer, step = std::move(step)](const auto&... arguments) {
    const std::lock_guard lock(hub_.mutex);
    if (find(peer->name) == peer) step(arguments...);
  };
}

void Peers::note_refusal(std::string_view caller, const Failure& refusal) {
  if (refusal->code() == Errc::unauthorized) ++refused_logins_;
  if (!is_refusal(refusal) || Clock::now() < quiet_until_) return;
  quiet_until_ = Clock::now() + std::chrono::seconds(10);
  log::warning(fmt::format("a call from {} was refused: {}", caller, refusal->what()));
}

void Peers::accept(const Failure& refusal, net::SocketPtr socket) {
  const std::lock_guard lock(hub_.mutex);
  if (refusal) return note_refusal("this machine", refusal);
  if (closed_ || handshakes_ == max_handshakes) return;
  PendingConnection::begin(
      *hub_.network, std::move(socket), false, credentials_, own_,
      [this](const Failure& failure, const PendingPtr& pending) {
        const std::lock_guard again(hub_.mutex);
        --handshakes_;
        if (closed_ || !pending) return;
        if (const Failure cause = failure ? failure : attempt([&] { admit(pending); }))
          note_refusal(pending->remote().text(), cause);
      },
      clients_ ? &clients_ : nullptr);
  ++handshakes_;
}

void Peers::admit(const PendingPtr& pending) {
  const Introduction& other = pending->other();
  if (other.token == 0) return agree(enrol(other.name), pending, false, [](const Failure&) {});
  if (const PeerPtr peer = find(other.name); peer && peer->connection && peer->token == other.token)
    peer->connection->add_data_socket(pending->take());
}

void Peers::call(const PeerPtr& peer, const net::Url& url, std::uint64_t token,
                 const PendingConnection::Introduced& done) {
  Introduction own = own_;
  own.token = token;
  const PendingConnection::Introduced introduced =
      while_known(peer, [peer, done](const Failure& failure, const PendingPtr& pending) {
        if (failure || pending->other().name == peer->name) return done(failure, pending);
        done(make_failure(Errc::not_found,
                          "the runtime there is called {}; check the name and the address",
                          quote(pending->other().name)),
             nullptr);
      });
  hub_.network->dial(url, own_.peer_timeout,
                     [this, own, introduced](const Failure& failure, const net::SocketPtr& socket) {
                       const Failure ended = failure ? failure : attempt([&] {
                         PendingConnection::begin(*hub_.network, socket, true, credentials_, own,
                                                  introduced);
                       });
                       if (ended) introduced(ended, nullptr);
                     });
}

// A silent peer is called too: if it answers, it is the connection that has stopped, and not it.
void Peers::dial(const PeerPtr& peer, std::chrono::milliseconds delay) {
  if (std::exchange(peer->is_dialling, true)) return;
  hub_.network->after(delay, while_known(peer, [this, peer, delay] {
                        peer->is_dialling = peer->address && !peer->is_responsive();
                        if (!peer->is_dialling) return;
                        call(
                            peer, *peer->address, 0,
                            [this, peer, delay](const Failure& failure, const PendingPtr& pending) {
                              const auto done = [this, peer, delay](const Failure& ended) {
                                redial(peer, delay, ended);
                              };
                              failure ? done(failure) : agree(peer, pending, true, done);
                            });
                      }));
}

void Peers::redial(const PeerPtr& peer, std::chrono::milliseconds delay, const Failure& failure) {
  peer->is_dialling = false;
  if (peer->is_responsive() || !peer->address) return;
  const bool refused = failure && is_refusal(failure);
  if (failure && !peer->connection) {
    const Failure named = make_failure(failure->code(), "cannot connect to {} at {}: {}",
                                       quote(peer->name), peer->address->text(), failure->what());
    if (refused && (!peer->refusal || std::string_view(peer->refusal->what()) != named->what()))
      log::warning(named->what());
    if (refused) peer->session->abort_all(named);
    peer->refusal = named;
  }
  dial(peer,
       refused ? longest_pause : std::min(2 * delay + std::chrono::milliseconds(2), longest_pause));
}

// The one whose name comes first proposes one socket at a time, and the other accepts unless it has
// a connection. A live connection is never replaced, so two processes of one name cannot mix.
void Peers::agree(const PeerPtr& peer, const PendingPtr& pending, bool dialled,
                  const net::Done& done) {
  const Failure taken = make_failure(
      Errc::peer_lost,
      "it is connected to another runtime of this name, or has not yet noticed a loss");
  if (peer->connection) peer->connection->liveness().note_caller();
  const auto negotiation = std::make_shared<Negotiation>();
  const net::Done conclude = while_known(
      peer, [this, peer, pending, dialled, done, taken, negotiation](const Failure& failure) {
        const Failure refusal = failure ? taken : attempt([&] {
          if (own_.name < peer->name) take_acceptance(*peer, pending->received(), *negotiation);
        });
        negotiation->invitation.reset();
        if (refusal) {
          peer->token = 0;
        } else {
          connect(peer, *pending, dialled, *negotiation);
        }
        done(refusal);
      });

  if (own_.name > peer->name) {
    return pending->receive_frame(
        Frame::Type::propose, while_known(peer, [this, peer, pending, conclude, done, taken,
                                                 negotiation](const Failure& failure) {
          if (failure || peer->token != 0 || pending->received().serial == 0) return done(taken);
          peer->token = pending->received().serial;
          pending->send_frame(accept_proposal(*peer, pending->received(), *negotiation),
                              peer->session->resumption(), conclude);
        }));
  }
  if (peer->token != 0) return done(taken);
  peer->token = net::random_token();
  pending->send_frame(propose(*peer, *negotiation), peer->session->resumption(),
                      [pending, conclude](const Failure& failure) {
                        failure ? conclude(failure)
                                : pending->receive_frame(Frame::Type::accept, conclude);
                      });
}

Frame Peers::propose(Peer& peer, Negotiation& negotiation) {
  negotiation.features = features_ & ~peer.avoided;
  const bool invites = (features_ & Frame::ipc) != 0 && !std::exchange(peer.lost_channel, false) &&
                       !attempt([&] { negotiation.invitation.emplace(); });
  return {.type = Frame::Type::propose,
          .serial = peer.token,
          .first = negotiation.features,
          .second = invites ? negotiation.invitation->number() : 0};
}

// Only a process of this machine finds the invitation, so that need not be asked.
Frame Peers::accept_proposal(const Peer& peer, const Frame& proposal, Negotiation& negotiation) {
  negotiation.features = features_ & ~peer.avoided & proposal.first;
  if ((negotiation.features & Frame::ipc) != 0 && proposal.second != 0)
    negotiation.channel = net::Channel::join(proposal.second, proposal.serial);
  if (negotiation.channel && attempt([&] { start_ipc(); })) negotiation.channel.reset();
  return {.type = Frame::Type::accept,
          .first = negotiation.features | (negotiation.channel ? Frame::joined : std::uint64_t{0})};
}

void Peers::take_acceptance(Peer& peer, const Frame& acceptance, Negotiation& negotiation) {
  negotiation.features &= acceptance.first;
  if ((acceptance.first & Frame::joined) == 0) return;
  require_frame(negotiation.invitation.has_value(), "joining without an invitation");
  peer.lost_channel = true;
  if (const Failure failure = attempt([&] {
        start_ipc();
        negotiation.channel = net::Channel::welcome(*negotiation.invitation, peer.token);
      }))
    raise(Errc::peer_lost, "{}", failure->what());
  peer.lost_channel = false;
}

void Peers::start_ipc() {
  if (!hub_.ipc) hub_.ipc = std::make_unique<IpcThreads>();
}

void Peers::connect(const PeerPtr& peer, PendingConnection& pending, bool dialled,
                    Negotiation& negotiation) {
  const Introduction& other = pending.other();
  const Connection::Terms terms{
      std::min(own_.chunk_bytes, other.chunk_bytes),
      std::chrono::nanoseconds(std::min(own_.peer_timeout, other.peer_timeout)) / 5,
      own_.peer_timeout, negotiation.features, peer->token};
  const std::weak_ptr<Peer> weak = peer;
  Connection::Events events{
      .on_first_frame = {},
      .on_silence = [this, weak](bool is_silent) { note_silence(weak.lock(), is_silent); },
      .on_ucx_failed = [weak] { weak.lock()->avoided |= Frame::rdma; },
      .on_lost = [this, weak](const Failure& cause) { lose(weak.lock(), cause); }};
  // By its first frame, the other end knows the token.
  if (dialled)
    events.on_first_frame = [this, weak, url = pending.remote()] {
      for (std::uint64_t socket = 0; socket < hub_.limits.peer_connections; ++socket)
        open_data_socket(weak.lock(), url, std::chrono::milliseconds(10));
    };
  peer->refusal = nullptr;
  const std::uint64_t incarnation = peer->session->incarnation();
  peer->connection = std::make_shared<Connection>(hub_, peer->session, terms, std::move(events));
  peer->connection->start(pending.take(), std::move(negotiation.channel), pending.resumption());
  const bool has_restarted = incarnation != 0 && incarnation != peer->session->incarnation();
  log::info(fmt::format("connected with {} at {}{}", quote(peer->name), pending.remote().text(),
                        has_restarted ? "; it has restarted, so turns count from zero" : ""));
}

void Peers::note_silence(const PeerPtr& peer, bool is_silent) {
  if (!is_silent) return log::info(fmt::format("{} is heard again", quote(peer->name)));
  const std::string news =
      fmt::format("{} has been silent for {:.3g} s; it may be paused, so its halves go on waiting",
                  quote(peer->name), seconds(own_.peer_timeout));
  peer->session->is_idle() ? log::info(news) : log::warning(news);
  dial(peer, {});
}

// A listener that many call at once turns some away, so a data socket is tried for a while.
void Peers::open_data_socket(const PeerPtr& peer, const net::Url& url,
                             std::chrono::milliseconds pause) {
  call(peer, url, peer->token,
       [this, peer, url, pause, weak = std::weak_ptr(peer->connection)](const Failure& failure,
                                                                        const PendingPtr& pending) {
         if (!peer->connection || peer->connection != weak.lock()) return;
         if (!failure) return peer->connection->add_data_socket(pending->take());
         if (is_refusal(failure) || pause > own_.peer_timeout)
           return peer->connection->fail_soon(failure);
         const auto next =
             peer->is_responsive() ? 2 * pause : pause;  // A paused peer gets its time.
         hub_.network->after(pause, while_known(peer, [this, peer, url, next, weak] {
                               if (peer->connection && peer->connection == weak.lock())
                                 open_data_socket(peer, url, next);
                             }));
       });
}

void Peers::lose(const PeerPtr& peer, const Failure& cause) {
  peer->loss = make_failure(Errc::peer_lost,
                            "the peer {} was lost: {}; once it is back, post both halves again",
                            quote(peer->name), cause->what());
  peer->session->is_idle() ? log::info(peer->loss->what()) : log::warning(peer->loss->what());
  peer->connection = nullptr;
  peer->token = 0;
  peer->lost_at = Clock::now();
  peer->is_awaited = false;
  peer->session->disconnect(peer->loss);
  dial(peer, {});
}

}  // namespace peerlane::transfer
