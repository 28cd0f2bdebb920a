#include "runtime/pending.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "scheduler/tenant.hpp"

namespace peerlane::runtime {
namespace {

/// The least advanced of the unfinished operations that `operation` comes after, or null.
const Operation* obstacle_of(Operation& operation) {
  const Operation* found = nullptr;
  for (Operation* each : {&operation, operation.partner}) {
    if (each == nullptr) continue;
    each->for_each_edge([&](const scheduler::Edge& edge) {
      if (edge.earlier->stage_reached <
          (found != nullptr ? found->stage_reached : scheduler::Stage::finished)) {
        found = edge.earlier;
      }
    });
  }
  return found;
}

bool is_unpaired(Operation& operation) {
  const PeerOperation* const remote = PeerOperation::of(operation);
  if (remote == nullptr) {
    const transfer::Half* const half = TransferOperation::of(operation);
    return half != nullptr && half->is_linked();
  }
  if (remote->is_from_any) return true;
  const transfer::PeerTransfer& half = *remote->peer_transfer;
  if (!remote->peer || half.access || (half.is_message && half.side == Side::send)) return false;
  const transfer::Peer::Lock lock(*remote->peer);
  return half.session != nullptr && !half.is_paired;
}

}  // namespace

std::string this_process() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("pid {} on {}", getpid(), host.data());
}

std::string waits_for(Operation& operation) {
  const Operation* const obstacle = obstacle_of(operation);
  const PeerOperation* const remote = PeerOperation::of(operation);
  if (remote != nullptr && remote->is_from_any)
    return fmt::format("a message of id {} from any peer", remote->id);
  if (const std::string there =
          remote != nullptr && remote->peer ? remote->peer->waits_for(*remote->peer_transfer) : "";
      !there.empty())
    return obstacle != nullptr ? there + ", and " + obstacle->full_name() : there;
  if (const transfer::Half* half = TransferOperation::of(operation);
      half != nullptr && half->is_linked()) {
    return fmt::format("a {} of id {}{}", transfer::name_of(transfer::opposite(half->side)),
                       half->id, obstacle != nullptr ? ", and " + obstacle->full_name() : "");
  }
  if (obstacle != nullptr) return obstacle->full_name();
  return remote != nullptr && remote->peer_transfer->gates > 0 ? "the caller's stream"
                                                               : "the device";
}

std::vector<PendingDetails> list_pending(const std::vector<scheduler::Journal*>& journals,
                                         std::size_t max) {
  std::vector<Operation*> operations;
  for (scheduler::Journal* journal : journals) {
    for (Operation& operation : journal->unsettled()) operations.push_back(&operation);
  }
  std::sort(operations.begin(), operations.end(),
            [](const Operation* a, const Operation* b) { return a->sequence < b->sequence; });
  if (operations.size() > max) {
    std::stable_partition(operations.begin(), operations.end(),
                          [](Operation* each) { return TransferOperation::of(*each) != nullptr; });
    operations.resize(max);
  }

  const Time now = Clock::now();
  std::vector<PendingDetails> list;
  list.reserve(operations.size());
  for (Operation* operation : operations) {
    const PeerOperation* const remote = PeerOperation::of(*operation);
    const transfer::Half* const half = TransferOperation::of(*operation);
    const Tenant* const tenant = operation->face->settled() ? nullptr : operation->face->tenant;
    list.push_back(
        {{.operation = operation->describe(),
          .device = operation->device.index,
          .side = half != nullptr ? half->side : Side::none,
          .id = half != nullptr ? half->id : 0,
          .peer = remote != nullptr && !remote->is_from_any ? remote->peer_transfer->peer : "",
          .age = now - operation->created,
          .waits_for = waits_for(*operation),
          .bytes = operation->size(),
          .client = tenant != nullptr ? tenant->number : 0},
         operation->is_message,
         is_unpaired(*operation)});
  }
  return list;
}

}  // namespace peerlane::runtime
