#include "transfer/transports/ipc/mapped_accesses.hpp"

#include "transfer/transports/ipc/claims.hpp"
#include "transfer/transports/ipc/late_side.hpp"
#include "transfer/transports/ipc/place.hpp"

namespace peerlane::transfer {
namespace {

const detail::Exposed& exposed_of(const PeerTransfer& half) { return half.access->exposed(); }

}  // namespace

// Only a kernel's writes can be stopped while their process is paused.
bool MappedAccesses::can_map(const PeerTransfer& half) const {
  const auto found = granted_.find(exposed_of(half).id);
  return found != granted_.end() && found->second.size == exposed_of(half).size &&
         half.insisted.value_or(Route::ipc) == Route::ipc &&
         (half.side == Side::receive || (found->second.writable && half.server->has_steps()));
}

void MappedAccesses::adopt(PeerTransfer& half) {
  Granted& granted = granted_.at(exposed_of(half).id);
  granted.users.insert(&half);
  half.partners_place = granted.place;
  half.grant = granted.claim;
  IpcState::of(half).is_access = true;
}

bool MappedAccesses::holds_claim(const PeerTransfer& half) const {
  return owner_->own_board->mapped.words().claims[Claims::index_of(half.grant)] ==
         static_cast<std::uint32_t>(half.grant);
}

void MappedAccesses::start(const PeerTransferPtr& half) {
  IpcState& state = IpcState::of(*half);
  if (half->is_look_up() || state.obstacle) return finish(*half, false);
  const bool puts = half->side == Side::send;
  if (!puts) state.reading.emplace(owner_->own_board, Claims::index_of(half->grant));
  if (!holds_claim(*half)) return finish(*half, false);
  half->choice = RouteChoice::of(why_mapped(puts, state.device->is_across));
  if (!state.partner) return finish(*half, true);
  device::Move move = LateSide::plan_copy(*half);
  if (puts)
    move.claim = Claims::read(half->grant, owner_->own_board->mapped.words(), half->device_index);
  move.done = link_.tracked(half, [this, &access = *half] {
    if (access.session != nullptr) finish(access, holds_claim(access));
  });
  half->submit(std::move(move), this);
}

void MappedAccesses::finish(PeerTransfer& half, bool has_landed) {
  forget(half);
  if (const auto relayed = IpcState::of(half).relayed) half.access->why_served = *relayed;
  half.transport_state.reset();
  half.seats.clear();
  if (has_landed) return session_.end(half, {});
  half.choice.reset();
  session_.accesses.decline(half);
}

void MappedAccesses::forget(PeerTransfer& half) {
  if (const auto found = granted_.find(exposed_of(half).id); found != granted_.end())
    found->second.users.erase(&half);
}

void MappedAccesses::take_exposed(const Frame& frame) {
  Place place = session_.take_place();
  place.state = Place::State::ready;
  require_frame(owner_->own_board && static_cast<std::uint32_t>(frame.first) != 0 &&
                    granted_.size() < Board::claim_count && !granted_.contains(frame.serial),
                "an exposure that it cannot grant");
  Claims::index_of(frame.first);
  granted_[frame.serial] = {place, frame.second, frame.writable, frame.first};
}

void MappedAccesses::take_withdrawn(const Frame& frame) {
  const auto found = granted_.find(frame.serial);
  if (found == granted_.end()) return;
  const auto users = std::move(found->second.users);
  granted_.erase(found);
  for (PeerTransfer* half : users) session_.abort(*half, withdrawn_failure());
}

}  // namespace peerlane::transfer
