#include "runtime/rank_calls.hpp"

#include <algorithm>

#include "runtime/captured_graphs.hpp"
#include "runtime/transfers.hpp"

namespace peerlane::runtime {

bool is_captured(const detail::Completion& operation) noexcept {
  return operation.settled() && operation.failure &&
         dynamic_cast<const CapturedOperation*>(&operation) != nullptr;
}

void RankCalls::expect_ranks() { peers_.expect_ranks(); }

std::string RankCalls::listen(const std::string& address) { return peers_.listen_also(address); }

void RankCalls::trust(const std::string& peer, const std::string& secret) {
  peers_.trust(peer, secret);
}

std::vector<std::string> RankCalls::senders(bool is_message, std::uint64_t id) {
  return peers_.senders(is_message, id);
}

void RankCalls::watch(bool is_message, std::uint64_t id, transfer::Watchers::Callback callback) {
  peers_.watchers().set(is_message, id, std::move(callback));
}

bool RankCalls::is_level(std::string_view peer, std::span<const std::uint64_t> ids) {
  const transfer::PeerPtr found = peers_.find(peer, 0);
  if (!found) return false;
  const transfer::Peer::Lock lock(*found);
  return std::ranges::all_of(
      ids, [&](std::uint64_t id) { return found->session.receives.is_level(id); });
}

void RankCalls::expire_in(detail::Completion& half, std::chrono::nanoseconds span) {
  if (const CapturedOperation* const captured = CapturedOperation::of(half)) {
    if (const auto graph = captured->graph.lock()) graph->expire_in(*captured, span);
    return;
  }
  TransferOperation* const found = TransferOperation::of(static_cast<Operation&>(half));
  if (found == nullptr) raise(Errc::invalid_argument, "only a transfer or a message can time out");
  transfers_.expire_in(*found, span);
}

void RankCalls::abandon(IdRange ids, std::string_view peer, const Failure& cause,
                        bool even_paired) {
  graphs_.abandon(ids, peer, cause);
  transfers_.abandon_ids(ids, peer, cause, even_paired);
}

}  // namespace peerlane::runtime
