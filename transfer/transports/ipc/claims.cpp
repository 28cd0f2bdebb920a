#include "transfer/transports/ipc/claims.hpp"

#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {
namespace {

using namespace std::chrono_literals;

/// A process's GPU work ends with it, unless a forked child holds its context open. Then the copy
/// runs to its end, which takes less than this.
constexpr auto after_exit = 200ms;

/// The copies that a sender's device was running when a claim was withdrawn.
struct Running {
  std::shared_ptr<const Neighbour> sender;
  std::uint8_t device;
  std::array<std::uint64_t, 2> activity;
  net::Done done{};
  Time given_up_at = never;

  [[nodiscard]] bool has_ended() const {
    const auto& now = sender->board->words().activity[device];
    return (activity[0] == 0 || now[0] != activity[0]) &&
           (activity[1] == 0 || now[1] != activity[1]);
  }
};

// The sender's socket may close long before its process has gone.
void await_end(net::Network& network, Running running) {
  if (running.has_ended() || Clock::now() >= running.given_up_at) return running.done({});
  if (running.given_up_at == never && running.sender->is_gone())
    running.given_up_at = Clock::now() + after_exit;
  network.after(200us, [&network, running = std::move(running)] { await_end(network, running); });
}

}  // namespace

kernels::Claim Claims::read(std::uint64_t grant, Board& board, std::size_t device) {
  require_frame(grant >> 32 < Board::claim_count, "the claim {}", grant >> 32);
  return {address_of(&board.claims[grant >> 32]), static_cast<std::uint32_t>(grant),
          address_of(&board.activity[device])};
}

void Claims::grant(const PeerTransferPtr& receive) {
  require_frame(sender_->can_push, "a push that it has no board for");
  waiting_.push_back(receive);
  flush();
}

// A claim is granted only once both halves are ready, so each soon comes free again.
void Claims::flush() {
  for (; !waiting_.empty() && (!free_.empty() || used_ < Board::claim_count);
       waiting_.pop_front()) {
    PeerTransfer& receive = *waiting_.front();
    if (receive.session == nullptr) continue;
    if (free_.empty()) free_.push_back(used_++);
    const std::uint32_t claim = free_.back();
    free_.pop_back();
    IpcState::of(receive).claim = claim;
    if (++last_token_ == 0) ++last_token_;
    sender_->board->words().claims[claim].store(last_token_, std::memory_order_release);
    const bool is_across =
        sender_->gpu_of(receive.partners_place.device) != receive.server->context().info().uuid;
    receive.mover = Mover::kernel;
    link_.session.receives.go(receive,
                              receive.place.is_staged ? RouteReason::staged
                              : is_across             ? RouteReason::pushed_across
                                                      : RouteReason::pushed,
                              std::uint64_t{claim} << 32 | last_token_);
  }
}

void Claims::end(PeerTransfer& receive) {
  const std::optional<std::uint32_t> claim = std::exchange(IpcState::of(receive).claim, {});
  if (!claim) return;
  sender_->board->words().claims[*claim] = 0;
  free_.push_back(*claim);
}

// A step first marks its activity, and then reads its claims. So one that is not seen here has yet
// to look, and will find nothing.
void Claims::withdraw(const PeerTransferPtr& receive) {
  if (!IpcState::of(*receive).claim) return;
  end(*receive);
  const std::uint8_t device = receive->partners_place.device;
  const auto& activity = sender_->board->words().activity[device];
  Running running{sender_, device, {activity[0], activity[1]}};
  if (running.has_ended()) return;
  running.done = link_.tracked(receive, [] {});
  net::Network& network = *link_.context.network;
  network.post([&network, running] { await_end(network, running); });
}

}  // namespace peerlane::transfer
