#include "transfer/transports/ipc/late_side.hpp"

#include "transfer/transports/ipc/claims.hpp"
#include "transfer/transports/ipc/place.hpp"
#include "views/views.hpp"

namespace peerlane::transfer {
namespace {

/// For its device.
std::uint64_t id_of(const Place& partners, const PeerTransfer& half) {
  return Relays::id_of(partners.device, half.side == Side::send);
}

/// What a `pushed` or an `unable` tells the receiver of its GPU.
std::uint8_t reach_of(const IpcState& state) {
  return state.detour ? static_cast<std::uint8_t>(static_cast<int>(*state.detour) + 1) : 0;
}

/// For a half that has found its partner's device.
bool shares_gpu(const PeerTransfer& half) {
  const IpcState& state = IpcState::of(half);
  return !half.server->context().is_host() && !state.device->is_across && !state.detour &&
         !(half.side == Side::send && is_on_host(half.partners_place));
}

}  // namespace

device::Move LateSide::plan_copy(PeerTransfer& half) {
  const IpcState& state = IpcState::of(half);
  const bool on_host = is_on_host(half.partners_place);
  device::Move move =
      plan_on_device(half, half.view, *state.partner, state.device->is_across || on_host);
  half.mover =
      half.server->has_steps() || move.plan.shared_runs > 0 ? Mover::kernel : move.plan.mover;
  move.tables[half.side == Side::send ? 0 : 1] = state.partners_table;
  return move;
}

void LateSide::advance(const PeerTransferPtr& half) {
  IpcState& state = IpcState::of(*half);
  if (state.has_begun || !find_way(half) || !state.is_due) return;
  state.has_begun = true;
  if (state.is_access) return accesses_.start(half);
  half->side == Side::send ? push(half) : pull(half);
}

bool LateSide::find_way(const PeerTransferPtr& half) {
  IpcState& state = IpcState::of(*half);
  const std::uint64_t id = id_of(half->partners_place, *half);
  if (!state.device) {
    state.device = imports_.need(half, Frame::Ask::device, id);
    if (half->is_look_up() && half->access->exposed().writable && half->server->has_steps())
      imports_.need(half, Frame::Ask::device, Relays::id_of(half->partners_place.device, true));
  }
  if (state.awaited > 0 || state.awaits_table) return false;
  const Place& place = half->partners_place;
  const bool sends = half->side == Side::send;
  state.detour = state.device->obstacle;
  if (state.is_access || (sends && !is_on_host(place))) state.obstacle = state.detour;
  if (state.obstacle || state.partner || (half->view.size() == 0 && !half->is_look_up()))
    return true;

  if (state.detour && place.kind != Place::Kind::host_stage) state.relayed = state.detour;
  if (!state.relayed) state.partner = find_partner(half);
  if (state.partner && half->is_look_up()) return true;
  if (state.partner && half->server->has_steps()) {
    const Pattern* const pattern = state.partner->pattern.get();
    state.awaits_table = half->is_in_call && pattern != nullptr && pattern->is_table();
    return !state.awaits_table;
  }
  if (state.partner) {
    if (!half->server->copier.check(
            plan_on_device(*half, half->view, *state.partner, state.device->is_across).plan))
      return true;
    state.partner.reset();
    state.relayed = RouteReason::too_scattered;
  }
  // The imports that it has asked for still refer to it, whatever it has met since.
  if (!state.relayed || state.awaited > 0) return false;

  state.layout = nullptr;
  state.segments.clear();
  if (place.kind == Place::Kind::host_stage)
    return (state.obstacle = RouteReason::no_relay).has_value();
  // The receiver expects the bytes in its place, so a push cannot take a relay of its own accord.
  if (state.is_access || (sends && !is_relay(place)))
    return (state.obstacle = state.relayed).has_value();
  const bool on_host = sends ? is_on_host(place) : state.detour.has_value();
  const bool fills_stage = on_host && !sends && half->stage.is_pinned();
  if (!state.relay)
    state.relay = imports_.need(
        half, Frame::Ask::relay,
        Relays::id_of(place.device, sends, on_host) | (fills_stage ? Relays::unpinned_bit : 0));
  if (state.awaited > 0) return false;
  state.obstacle = state.relay->obstacle;
  return true;
}

std::optional<Selection> LateSide::find_partner(const PeerTransferPtr& half) {
  IpcState& state = IpcState::of(*half);
  const Place& place = half->partners_place;
  const auto relay = [&](RouteReason why) {
    state.relayed = why;
    return std::nullopt;
  };
  std::span<const std::uint64_t> ids(&place.id, 1);
  if (place.kind == Place::Kind::layout) {
    if (!state.layout) state.layout = imports_.need(half, Frame::Ask::layout, place.id);
    if (state.awaited > 0) return {};
    if (state.layout->obstacle) return relay(*state.layout->obstacle);
    ids = state.layout->layout->segment_ids();
  } else if (place.kind != Place::Kind::segment && place.kind != Place::Kind::host_stage) {
    return relay(half->access ? half->access->why_served : RouteReason::unexportable);
  }

  while (state.segments.size() < ids.size()) {
    ImportPtr segment = imports_.need(half, Frame::Ask::segment, ids[state.segments.size()]);
    if (!segment) return relay(RouteReason::mapping_limit);
    state.segments.push_back(std::move(segment));
  }
  if (state.awaited > 0) return {};
  boost::container::small_vector<Extent, 1> extents;
  for (const ImportPtr& segment : state.segments) {
    if (segment->obstacle) return relay(*segment->obstacle);
    extents.push_back(segment->mapping->extent());
  }
  const auto own_part = [&](const Selection& whole) -> std::optional<Selection> {
    if (!state.is_access) return part_of(whole, place.offset, half->view.size());
    const Selection exposure = part_of(whole, place.offset, half->access->exposed().size);
    Selection part;
    const auto place_it = [&] {
      part = placed_in(exposure, half->access->remote.bytes, session_.limits().view_pieces);
    };
    return attempt(place_it) ? relay(RouteReason::too_scattered) : std::optional(std::move(part));
  };
  if (!state.layout) return own_part({extents[0]});

  // While its segments stay where they are, the view and its table on the GPU serve again.
  Import& layout = *state.layout;
  if (!std::ranges::equal(extents, layout.view_segments)) {
    layout.view = layout.layout->within({extents.data(), extents.size()});
    layout.view_segments.assign(extents.begin(), extents.end());
  }
  return own_part(layout.view);
}

void LateSide::pull(const PeerTransferPtr& receive) {
  IpcState& state = IpcState::of(*receive);
  if (state.obstacle) {
    receive->seats.clear();
    return link_.decline(Route::ipc, receive, *state.obstacle);
  }
  if (state.relay) return session_.receives.go(*receive, *state.relayed);
  const RouteReason why = state.detour ? *state.detour
                          : receive->partners_place.is_staged
                              ? RouteReason::staged
                              : why_mapped(false, state.device->is_across);
  if (!state.partner) {
    session_.receives.go(*receive, why);
    return session_.receives.pulled(*receive);
  }
  const auto then = [this, half = receive.get()] {
    if (half->session != nullptr) session_.receives.pulled(*half);
  };
  if (is_on_host(receive->partners_place) && !receive->server->has_steps()) {
    copy_with_host(link_, receive, 0, state.partner->range, then);
  } else {
    device::Move move = plan_copy(*receive);
    move.done = link_.tracked(receive, then);
    receive->submit(std::move(move), this);
  }
  session_.receives.go(*receive, why);
}

void LateSide::push(const PeerTransferPtr& send) {
  IpcState& state = IpcState::of(*send);
  if (state.obstacle) {
    send->pushes = false;
    send->seats.clear();
    session_.unset_cleared(*send);
    return session_.send_frame(
        {.type = Frame::Type::unable, .kind = reach_of(state), .serial = send->serial});
  }
  require_frame(is_relayed(*send) == (state.relay != nullptr) &&
                    send->choice->through_host == is_on_host(send->partners_place) &&
                    send->view.size() > 0,
                "a push to another place");
  if (state.relay)
    return relays_.add(send, {state.relay, state.relay->mapping.get()}, state.device->is_across,
                       shares_gpu(*send));
  device::Move move = plan_copy(*send);
  move.claim = Claims::read(send->grant, imports_.board(), send->device_index);
  move.done = link_.tracked(send, [this, half = send.get(), reach = reach_of(state)] {
    if (half->session == nullptr) return;
    ++half->chunks;
    session_.send_frame({.type = Frame::Type::pushed, .kind = reach, .serial = half->serial});
  });
  send->submit(std::move(move), this);
}

// The peer's answer takes a round trip, which a send need not wait for if it can tell what that
// will ask of it. It cannot if the receive was told of during this call: that may yet pull.
Transport::Rest LateSide::commit_unpaired(PeerTransfer& send, bool must_end) {
  Sends& sends = session_.sends;
  if (!send.pushes || sends.is_answered(send) || !sends.postings.next(send.id)) return {};
  if (!send.expects_partner && !must_end) return {false};
  const Place* const guess = sends.guess_partner(send);
  if (guess == nullptr) return {must_end};
  const std::uint64_t device = id_of(*guess, send);
  const bool has_way =
      guess->kind == Place::Kind::host_stage
          ? imports_.knows(send, Frame::Ask::device, device)
          : guess->kind == Place::Kind::segment && imports_.has(send, Frame::Ask::device, device);
  if (!has_way || !imports_.has(send, Frame::Ask::segment, guess->id)) return {must_end};
  const bool is_soon = send.is_ready && guess->state == Place::State::ready && !send.view.pattern;
  if (guess->state != Place::State::held_back) send.reserve_seats(1, is_soon ? this : nullptr);
  return {};
}

Transport::Rest LateSide::commit(const PeerTransferPtr& half, bool must_end,
                                 std::uint64_t max_stage_bytes) {
  if (!half->transport_state || !half->server->has_steps() || half->is_look_up()) return {};
  IpcState& state = IpcState::of(*half);
  if (!state.is_access && !is_late(*half))
    return half->side == Side::send && !half->is_paired ? commit_unpaired(*half, must_end)
                                                        : Transport::Rest{};
  if (state.awaited > 0 && !must_end) return {false, imports_.is_mapping()};
  if (state.awaits_table) {
    const auto table = std::make_shared<std::shared_ptr<device::StepTable>>();
    const net::Done resume = link_.guarded([this, half, table](const Failure&) {
      if (half->session == nullptr) return;
      IpcState::of(*half).partners_table = *table;
      IpcState::of(*half).awaits_table = false;
      advance(half);
    });
    return {false, true,
            [&tables = half->server->copier.tables(), partner = *state.partner, table, resume] {
              resume(attempt([&] { *table = tables.for_steps(partner); }));
            }};
  }
  if (state.obstacle || half->partners_place.state == Place::State::held_back) return {};
  if (state.partner && !state.has_begun) half->reserve_seats(1);
  // A half that could have been neither mapped nor staged leaves its chunks to the server.
  if (state.relay && state.awaited == 0 &&
      (std::get<1>(state.relay->key) & Relays::unpinned_bit) == 0 &&
      (half->view.size() <= max_stage_bytes || !half->segments.empty())) {
    const std::uint64_t chunks =
        (half->view.size() - 1) /
            Relays::chunk_bytes(state.relay->mapping->extent(), shares_gpu(*half)) +
        1;
    const std::uint64_t begun =
        half->chunks + (half->side == Side::receive ? half->copies_under_way : 0);
    half->reserve_seats(chunks - std::min(begun, chunks));
  }
  return {};
}

}  // namespace peerlane::transfer
