#include "transfer/transports/ipc/claims.hpp"

#include "transfer/peer/peer_context.hpp"
#include "transfer/transports/ipc/place.hpp"

namespace peerlane::transfer {
namespace {

using namespace std::chrono_literals;

/// A process's GPU work ends with it, unless a forked child holds its context open. Then the copy
/// runs to its end, which takes less than this.
constexpr auto after_exit = 200ms;

/// Only its own host counts a get out, and that may be paused. A get that is not waited for fails,
/// since it looks at its claim again after its copy.
constexpr auto max_reading = 1s;

/// The copies that the other side was running when a claim was withdrawn.
struct Running {
  std::shared_ptr<const Neighbour> sender;
  /// The words of activity that were not 0, with their values then.
  std::vector<std::pair<const std::atomic<std::uint64_t>*, std::uint64_t>> activity{};
  const std::atomic<std::uint32_t>* readers = nullptr;
  Time readers_until = Clock::now() + max_reading;
  net::Done done{};
  Time given_up_at = never;

  void add_device(std::size_t device) {
    if (!sender->can_push) return;
    for (const auto& word : sender->board->words().activity[device]) {
      if (const std::uint64_t value = word; value != 0) activity.emplace_back(&word, value);
    }
  }

  [[nodiscard]] bool has_ended() const {
    return std::ranges::all_of(activity, [](auto each) { return *each.first != each.second; }) &&
           (readers == nullptr || *readers == 0 || Clock::now() >= readers_until);
  }
};

// The sender's socket may close long before its process has gone.
void await_end(net::Network& network, Running running) {
  if (running.has_ended() || Clock::now() >= running.given_up_at) return running.done({});
  if (running.given_up_at == never && running.sender->is_gone())
    running.given_up_at = Clock::now() + after_exit;
  network.after(200us, [&network, running = std::move(running)] { await_end(network, running); });
}

/// For a caller under the peer's lock, which `done` takes.
void post_await_end(net::Network& network, Running running) {
  network.post([&network, running = std::move(running)] { await_end(network, running); });
}

}  // namespace

std::uint32_t Claims::index_of(std::uint64_t grant) {
  require_frame(grant >> 32 < Board::claim_count, "the claim {}", grant >> 32);
  return static_cast<std::uint32_t>(grant >> 32);
}

kernels::Claim Claims::read(std::uint64_t grant, Board& board, std::size_t device) {
  return {address_of(&board.claims[index_of(grant)]), static_cast<std::uint32_t>(grant),
          address_of(&board.activity[device])};
}

std::uint64_t Claims::take_free() {
  if (free_.empty()) free_.push_back(used_++);
  const std::uint32_t claim = free_.back();
  free_.pop_back();
  if (++last_token_ == 0) ++last_token_;
  sender_->board->words().claims[claim].store(last_token_, std::memory_order_release);
  return std::uint64_t{claim} << 32 | last_token_;
}

std::optional<std::uint64_t> Claims::grant_lasting() {
  if (!sender_->board || lasting_ == Board::claim_count / 2 || !has_free()) return {};
  ++lasting_;
  return take_free();
}

// A get is counted before it first reads its claim, as a step marks its activity.
void Claims::withdraw_lasting(std::uint64_t grant, std::shared_ptr<const void> exposure) {
  const std::uint32_t claim = index_of(grant);
  Board& board = sender_->board->words();
  board.claims[claim] = 0;
  Running running{.sender = sender_, .readers = &board.readers[claim]};
  for (std::size_t i = 0; i < std::min(sender_->gpus.size(), board.activity.size()); ++i)
    running.add_device(i);
  const auto give_back = [this, claim](const Failure&) {
    free_.push_back(claim);
    --lasting_;
  };
  if (running.has_ended()) return give_back({});
  running.done = [kept = std::move(exposure), then = link_.guarded(give_back)](const Failure&) {
    then({});
  };
  post_await_end(*link_.context.network, std::move(running));
}

void Claims::grant(const PeerTransferPtr& receive) {
  require_frame(sender_->can_push, "a push that it has no board for");
  waiting_.push_back(receive);
  flush();
}

// A claim is granted only once both halves are ready, so each soon comes free again.
void Claims::flush() {
  for (; !waiting_.empty() && has_free(); waiting_.pop_front()) {
    PeerTransfer& receive = *waiting_.front();
    if (receive.session == nullptr) continue;
    const std::uint64_t grant = take_free();
    IpcState::of(receive).claim = index_of(grant);
    const bool is_across =
        sender_->gpu_of(receive.partners_place.device) != receive.server->context().info().uuid;
    receive.mover = Mover::kernel;
    link_.session.receives.go(receive,
                              receive.place.is_staged
                                  ? IpcState::of(receive).detour.value_or(RouteReason::staged)
                                  : why_mapped(true, is_across),
                              grant);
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
  Running running{sender_};
  running.add_device(receive->partners_place.device);
  if (running.has_ended()) return;
  running.done = link_.tracked(receive, [] {});
  post_await_end(*link_.context.network, std::move(running));
}

}  // namespace peerlane::transfer
