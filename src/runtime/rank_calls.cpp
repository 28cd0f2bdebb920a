#include "runtime/rank_calls.hpp"

#include "runtime/captured_graphs.hpp"
#include "runtime/transfers.hpp"
#include "transfer/peer/negotiation.hpp"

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

std::vector<std::optional<std::uint64_t>> RankCalls::negotiate(
    const std::vector<WantedBatch>& batches, std::chrono::nanoseconds patience,
    std::chrono::nanoseconds timeout) {
  std::vector<transfer::Negotiation> all;
  for (const auto& [peer, ids, shape, send_as] : batches) {
    if (ids.empty()) raise(Errc::invalid_argument, "a batch has no halves");
    transfer::Negotiation& next = all.emplace_back();
    next.side = send_as ? Side::send : Side::receive;
    next.batch = std::make_shared<const transfer::Batch>(ids, shape);
    next.id = send_as.value_or(0);
    next.peer = peers_.find(peer, 0);
    next.timeout = timeout;
  }
  transfer::negotiate(all, patience);
  std::vector<std::optional<std::uint64_t>> agreed(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].state == transfer::Agreement::State::agreed) agreed[i] = all[i].id;
  }
  return agreed;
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
  graphs_.abandon(ids, peer, cause, even_paired);
  transfers_.abandon_ids(ids, peer, cause, even_paired);
}

}  // namespace peerlane::runtime
