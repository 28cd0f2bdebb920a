#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

void PeerTransfer::submit(device::Move&& move, const void* group) {
  move.is_abandoned = &is_over;
  move.tables[side == Side::send ? 1 : 0] = table;
  if (move.to.size() == view.size()) move.last_for = waiter;
  device::Steps::Seat seat;
  if (!seats.empty()) {
    seat = std::move(seats.back());
    seats.pop_back();
  } else if (is_in_call && server->has_steps()) {
    seat = server->steps->reserve(device::Round::lists(move) ? group : nullptr, move.to.size());
  }
  server->move(std::move(move), std::move(seat));
}

// A step that waited for work which is not yet in any stream could keep a module load or a free of
// the application's from ever returning.
void PeerTransfer::reserve_seats(std::uint64_t copies, const void* group) {
  if (!server->has_steps() || place.state == Place::State::held_back) return;
  while (seats.size() < std::min(copies, device::Steps::max_queued))
    seats.push_back(server->steps->reserve(group, view.size()));
}

void PeerTransfer::set_partners_state(Place::State state) {
  partners_place.state = state;
  const bool fills_stage = side == Side::send && stage && !stage.has_begun;
  if (state == Place::State::held_back && !fills_stage) seats.clear();
}

}  // namespace peerlane::transfer
