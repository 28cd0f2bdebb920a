#include "transfer/peer/connector.hpp"

#include "base/log.hpp"
#include "net/crypto.hpp"
#include "transfer/peer/peer.hpp"

namespace peerlane::transfer {
namespace {

constexpr std::chrono::milliseconds longest_pause{500};

/// Runs a step towards shared memory. If that fails, the two go on without, and the log says why.
template <class Step>
bool try_sharing(const Peer& peer, Step step) {
  const Failure failure = attempt(step);
  if (failure)
    log::warning(fmt::format("no memory can be shared with {}, since {}", quote(peer.name()),
                             failure->what()));
  return !failure;
}

}  // namespace

Connector::Connector(Peer& peer, PeerContext& context) : peer_(peer), context_(context) {
  if (!context.has_ranks) return;
  peer.session.sends.mix_devices();
  peer.session.receives.on_unmatched = [this](bool is_message, std::uint64_t id) {
    context_.watchers.note_send(peer_.name(), is_message, id);
  };
}

bool Connector::is_gone() const noexcept { return context_.has_ranks && loss_; }

template <class Step>
auto Connector::while_open(Step step) {
  return [this, peer = peer_.shared_from_this(), step = std::move(step)](const auto&... arguments) {
    const Peer::Lock lock(*peer);
    if (!is_closed_) step(arguments...);
  };
}

void Connector::set_address(std::optional<net::Url> address) {
  if (is_gone()) return;
  added_at_ = Clock::now();
  address_ = std::move(address);
  loss_ = nullptr;
  dial({});
}

void Connector::admit(const PendingPtr& pending) {
  if (is_gone()) return;
  const std::uint64_t token = pending->other().token;
  if (token == 0) return agree(pending, false, [](const Failure&) {});
  if (connection_ && token == token_)
    connection_->add_data_socket(pending->take(), [](const Failure&) {});
}

void Connector::close() {
  is_closed_ = true;
  if (connection_) std::exchange(connection_, {})->close();
}

void Connector::await_return() {
  if (is_gone()) return peer_.session.abort_all(loss_);
  if (loss_ && !connection_) give_up_after(context_.own.peer_timeout);
}

void Connector::give_up_after(std::chrono::nanoseconds delay) {
  if (std::exchange(is_awaited_, true)) return;
  context_.network->after(
      delay, while_open([this, lost_at = lost_at_] {
        if (lost_at_ != lost_at) return;
        is_awaited_ = false;
        if (!loss_ || connection_) return;
        const std::chrono::nanoseconds timeout = context_.own.peer_timeout;
        const Time due = Clock::now() - timeout;
        // Each look passes over all halves, so it takes those of a tenth of the timeout together.
        if (const Time next = peer_.session.give_up_to(due, loss_); next != never)
          give_up_after(std::max<std::chrono::nanoseconds>(next - due, timeout / 10));
      }));
}

void Connector::call(const net::Url& url, std::uint64_t token,
                     const PendingConnection::Introduced& done) {
  Introduction own = context_.own;
  own.token = token;
  const PendingConnection::Introduced introduced =
      while_open([this, done](const Failure& failure, const PendingPtr& pending) {
        if (failure || pending->other().name == peer_.name()) return done(failure, pending);
        done(make_failure(Errc::not_found,
                          "the runtime there is called {}; check the name and the address",
                          quote(pending->other().name)),
             nullptr);
      });
  context_.network->dial(url, context_.own.peer_timeout,
                         [&context = context_, credentials = context_.credentials_for(peer_.name()),
                          own, introduced](const Failure& failure, const net::SocketPtr& socket) {
                           const Failure ended = failure ? failure : attempt([&] {
                             PendingConnection::begin(*context.network, socket, true, credentials,
                                                      own, introduced);
                           });
                           if (ended) introduced(ended, nullptr);
                         });
}

// A silent peer is called too: if it answers, it is the connection that has stopped, and not it.
void Connector::dial(std::chrono::milliseconds delay) {
  if (std::exchange(is_dialling_, true)) return;
  context_.network->after(
      delay, while_open([this, delay] {
        is_dialling_ = address_ && !is_responsive() && !is_gone();
        if (!is_dialling_) return;
        call(*address_, 0, [this, delay](const Failure& failure, const PendingPtr& pending) {
          const auto done = [this, delay](const Failure& ended) { redial(delay, ended); };
          failure ? done(failure) : agree(pending, true, done);
        });
      }));
}

void Connector::redial(std::chrono::milliseconds delay, const Failure& failure) {
  is_dialling_ = false;
  if (is_responsive() || !address_ || is_gone()) return;
  const bool refused = failure && is_refusal(failure);
  if (failure && !connection_) {
    const Failure named = make_failure(failure->code(), "cannot connect to {} at {}: {}",
                                       quote(peer_.name()), address_->text(), failure->what());
    if (context_.has_ranks && !is_engaged() && is_hopeless(failure)) return lose(named);
    if (refused && (!refusal_ || std::string_view(refusal_->what()) != named->what()))
      log::warning(named->what());
    if (refused) peer_.session.abort_all(named);
    refusal_ = named;
  }
  dial(refused ? longest_pause : std::min(2 * delay + std::chrono::milliseconds(2), longest_pause));
}

bool Connector::is_hopeless(const Failure& failure) const {
  const auto* const call = dynamic_cast<const net::Unreachable*>(failure.get());
  if (call == nullptr) return is_refusal(failure);
  return call->nobody_listens || Clock::now() - added_at_ >= context_.own.peer_timeout;
}

// The one whose name comes first proposes one socket at a time, and the other accepts unless it has
// a connection. A live connection is never replaced, so two processes of one name cannot mix.
void Connector::agree(const PendingPtr& pending, bool dialled, const net::Done& done) {
  const Failure taken = make_failure(
      Errc::peer_lost,
      "it is connected to another runtime of this name, or has not yet noticed a loss");
  if (connection_) connection_->liveness().note_caller();
  const auto negotiation = std::make_shared<Negotiation>();
  const net::Done conclude =
      while_open([this, pending, dialled, done, taken, negotiation](const Failure& failure) {
        const Failure refusal = failure ? taken : attempt([&] {
          if (context_.own.name < peer_.name()) take_acceptance(pending->received(), *negotiation);
        });
        negotiation->invitation.reset();
        if (refusal) {
          token_ = 0;
        } else {
          connect(*pending, dialled, *negotiation);
        }
        done(refusal);
      });

  if (context_.own.name > peer_.name()) {
    return pending->receive_frame(
        Frame::Type::propose,
        while_open([this, pending, conclude, done, taken, negotiation](const Failure& failure) {
          if (failure || token_ != 0 || pending->received().serial == 0 || is_gone())
            return done(taken);
          token_ = pending->received().serial;
          pending->send_frame(accept_proposal(pending->received(), *negotiation),
                              peer_.session.resumption(), conclude);
        }));
  }
  if (token_ != 0 || is_gone()) return done(taken);
  token_ = net::random_token();
  pending->send_frame(propose(*negotiation), peer_.session.resumption(),
                      [pending, conclude](const Failure& failure) {
                        failure ? conclude(failure)
                                : pending->receive_frame(Frame::Type::accept, conclude);
                      });
}

Frame Connector::propose(Negotiation& negotiation) {
  negotiation.features = context_.transports.features;
  const bool invites = (context_.transports.features & Frame::ipc) != 0 &&
                       !std::exchange(lost_channel_, false) &&
                       try_sharing(peer_, [&] { negotiation.invitation.emplace(); });
  return {.type = Frame::Type::propose,
          .serial = token_,
          .first = negotiation.features,
          .second = invites ? negotiation.invitation->number() : 0};
}

// Only a process of this machine finds the invitation, so that need not be asked.
Frame Connector::accept_proposal(const Frame& proposal, Negotiation& negotiation) {
  negotiation.features = context_.transports.features & proposal.first;
  if ((negotiation.features & Frame::ipc) != 0 && proposal.second != 0)
    try_sharing(peer_, [&] {
      auto channel = net::Channel::join(proposal.second, proposal.serial);
      if (channel) context_.expect_channel();
      negotiation.channel = std::move(channel);
    });
  return {.type = Frame::Type::accept,
          .first = negotiation.features | (negotiation.channel ? Frame::joined : std::uint64_t{0})};
}

void Connector::take_acceptance(const Frame& acceptance, Negotiation& negotiation) {
  negotiation.features &= acceptance.first;
  if ((acceptance.first & Frame::joined) == 0) return;
  require_frame(negotiation.invitation.has_value(), "joining without an invitation");
  lost_channel_ = !try_sharing(peer_, [&] {
    context_.expect_channel();
    negotiation.channel = net::Channel::welcome(*negotiation.invitation, token_);
  });
  if (lost_channel_) raise(Errc::peer_lost, "its shared memory cannot be used, as the log says");
}

void Connector::connect(PendingConnection& pending, bool dialled, Negotiation& negotiation) {
  const Introduction& other = pending.other();
  const Terms terms{
      std::min(context_.own.chunk_bytes, other.chunk_bytes),
      std::chrono::nanoseconds(std::min(context_.own.peer_timeout, other.peer_timeout)) / 5,
      context_.own.peer_timeout, negotiation.features, token_};
  Connection::Events events{.dial_data_sockets = {},
                            .on_silence = [this](bool is_silent) { note_silence(is_silent); },
                            .on_lost = [this](const Failure& cause) { lose(cause); }};
  // The other end has sent a frame by then, and so knows the token.
  if (dialled)
    events.dial_data_sockets = [this, url = pending.remote()] {
      for (std::uint64_t socket = 0; socket < context_.limits.peer_connections; ++socket)
        open_data_socket(url, std::chrono::milliseconds(10));
    };
  refusal_ = nullptr;
  const std::uint64_t incarnation = peer_.session.incarnation();
  connection_ = std::make_shared<Connection>(peer_, terms, pending.take(),
                                             std::move(negotiation.channel), std::move(events));
  connection_->start(pending.resumption());
  context_.watchers.note_change(peer_.info());
  const bool has_restarted = incarnation != 0 && incarnation != peer_.session.incarnation();
  log::info(fmt::format("connected with {} at {}{}", quote(peer_.name()), pending.remote().text(),
                        has_restarted ? "; it has restarted, so turns count from zero" : ""));
}

void Connector::note_silence(bool is_silent) {
  if (!is_silent) return log::info(fmt::format("{} is heard again", quote(peer_.name())));
  const std::string news =
      fmt::format("{} has been silent for {:.3g} s; it may be paused, so its halves go on waiting",
                  quote(peer_.name()), seconds(context_.own.peer_timeout));
  peer_.session.is_idle() ? log::info(news) : log::warning(news);
  dial({});
}

// A listener that many call at once turns some away, so a data socket is tried for a while.
void Connector::open_data_socket(const net::Url& url, std::chrono::milliseconds pause) {
  const auto is_current = [this, weak = std::weak_ptr(connection_)] {
    return connection_ && connection_ == weak.lock();
  };
  const auto retry = [this, url, pause, is_current](const Failure& failure) {
    if (is_refusal(failure) || pause > context_.own.peer_timeout)
      return connection_->fail_soon(failure);
    const auto next = is_responsive() ? 2 * pause : pause;  // A paused peer gets its time.
    context_.network->after(pause, while_open([this, url, next, is_current] {
                              if (is_current()) open_data_socket(url, next);
                            }));
  };
  call(url, token_, [this, is_current, retry](const Failure& failure, const PendingPtr& pending) {
    if (is_current())
      failure ? retry(failure) : connection_->add_data_socket(pending->take(), retry);
  });
}

void Connector::lose(const Failure& cause) {
  loss_ = make_failure(
      Errc::peer_lost, "the peer {} was lost: {}{}", quote(peer_.name()), cause->what(),
      context_.has_ranks ? ""
                         : "; once it is back, repeat what has failed, a transfer on both sides");
  // At the end of a job, a rank may well go while another is taking its leave.
  const bool is_usual = peer_.session.is_idle() || context_.has_ranks;
  is_usual ? log::info(loss_->what()) : log::warning(loss_->what());
  const bool was_connected = std::exchange(connection_, nullptr) != nullptr;
  token_ = 0;
  lost_at_ = Clock::now();
  is_awaited_ = false;
  peer_.session.disconnect(loss_);
  context_.watchers.note_loss(peer_.name(), loss_);
  if (was_connected) context_.watchers.note_change(peer_.info());
  dial({});
}

}  // namespace peerlane::transfer
