#include "transfer/transports/ipc/early_side.hpp"

#include "transfer/transports/ipc/place.hpp"
#include "transfer/transports/ipc/relays.hpp"

namespace peerlane::transfer {
namespace {

using Ask = Frame::Ask;

/// Two processes on one GPU get it in turns, so a change of the copier costs ten times this. A
/// receive whose forerunner has pulled therefore gives its send so long to come first again.
constexpr std::chrono::microseconds tie{15};

/// Why one GPU does not take another's memory. These last, so the next transfer expects the same.
constexpr std::array lasting_detours{RouteReason::no_peer_access, RouteReason::gpu_out_of_reach,
                                     RouteReason::wrong_probe, RouteReason::slow_probe};

}  // namespace

EarlySide::Look EarlySide::look(PeerTransfer& half, bool is_fresh) {
  Look seen;
  const auto take_look = [&] {
    if (!neighbour_) return false;
    const backend::Context& context = half.server->context();
    seen.neighbour = neighbour_.get();
    if (!neighbour_->has_device(context.is_host())) {
      seen.detour = RouteReason::other_kind;
    } else if (const auto found = detours_.find({half.device_index, half.side});
               found != detours_.end()) {
      seen.detour = found->second;
    }
    seen.has_pulled_on_shared_gpu = has_pulled_on_shared_gpu_;
    seen.is_awaited = half.side == Side::send
                          ? half.pushes && link_.session.sends.is_awaited(half.id)
                          : link_.session.receives.is_awaited(half);
    if (seen.is_awaited || context.is_host()) return true;
    exporter_.hold_segments(half);
    for (const memory::Registration& range : half.segments) {
      if (exporter_.lacks(Ask::segment, range.id))
        seen.lacking.push_back(Exporter::segment_of(*half.server->registry, range));
    }
    if (!is_relay(half.place)) return true;
    Exporter::Item relay =
        exporter_.relay_of(half, is_on_host(half.place), neighbour_->shares_gpu(context));
    if (exporter_.lacks(Ask::relay, relay.id)) seen.lacking.push_back(std::move(relay));
    return true;
  };
  if (link_.locked(is_fresh, std::ref(take_look)) && seen.neighbour == nullptr)
    link_.await(take_look);
  return seen;
}

void EarlySide::prepare_unconnected(PeerTransfer& send) {
  if (send.view.size() > 0) send.segments = send.find_segments();
  if (needs_loan(send.segments)) send.segments.clear();
  send.place = place_of(send.segments, send.view);
}

bool EarlySide::open_all(PeerTransfer& half, const Look& seen) {
  return std::ranges::all_of(
      seen.lacking, [&](const Exporter::Item& item) { return exporter_.open_ahead(half, item); });
}

// Without steps a stage would need the driver as a relay does, and the relay overlaps its copies.
bool EarlySide::stage(PeerTransfer& half, bool on_host) {
  if (on_host && !half.server->has_steps()) return false;
  Stage made{on_host ? shared_.stage_on_host(half.server->context(), half.view.size())
                     : staging_.stage_on_device(*half.server, half.view.size()),
             on_host ? Stage::Kind::shared_pinned : Stage::Kind::on_device};
  if (!made) return false;
  const Extent extent{address_of(made.memory.get()),
                      address_of(made.memory.get()) + half.view.size()};
  const memory::Registration range = half.server->registry->find(extent);
  if (range.sharing == backend::Sharing::none) return false;
  half.segments = {range};
  half.stage = std::move(made);
  half.place = place_of(half.segments, {extent});
  half.place.is_staged = true;
  if (on_host) half.place.kind = Place::Kind::host_stage;
  return true;
}

bool EarlySide::prepare(PeerTransfer& half) {
  const bool sends = half.side == Side::send;
  const bool is_host = half.server->context().is_host();
  if (half.view.size() == 0) return true;
  half.transport_state = std::make_unique<IpcState>();
  half.pushes = sends && half.server->has_steps();
  if (sends || !is_host) half.segments = half.find_segments();
  half.place = place_of(half.segments, half.view);
  // In a flood the news is left to gather, unless it could save work.
  Look seen = look(half, half.segments.empty());
  if (!seen.lacking.empty()) seen = look(half, true);
  if (!sends && seen.has_pulled_on_shared_gpu) {
    for (Spinner spinner; !seen.is_awaited && spinner.pause() < tie;) seen = look(half, true);
    if (!seen.is_awaited) link_.locked(false, [&] { has_pulled_on_shared_gpu_ = false; });
  }
  // Both halves of a batch are posted at once, so its copier would change by chance.
  if (sends && half.batch && seen.neighbour != nullptr &&
      seen.neighbour->shares_gpu(half.server->context())) {
    for (Spinner spinner; !seen.is_awaited && spinner.pause() < 4 * tie;) seen = look(half, true);
  }

  const bool is_likely = seen.neighbour != nullptr;
  const bool on_host = seen.detour.has_value();
  const bool is_pushed_to = !sends && is_likely && seen.neighbour->can_push;
  if ((!sends && !is_pushed_to) ||
      !may_map(half.segments, seen.neighbour, shared_.loans, staging_.max_stage_bytes))
    half.segments.clear();
  half.place = place_of(half.segments, half.view);
  half.expects_partner = seen.is_awaited;
  if (is_host || !is_likely || seen.is_awaited) return is_likely;
  if (!sends && !is_pushed_to) {
    // Nobody will push, so the host is to drain the sender's relay into a stage.
    if (on_host && half.server->has_steps() && !half.reach.is_pinned)
      half.stage = {staging_.stage_on_host(half.view.size())};
    return true;
  }

  IpcState::of(half).detour = seen.detour;
  if (!on_host && !half.segments.empty() && open_all(half, seen)) return true;
  if (stage(half, on_host) && open_all(half, look(half, false))) {
    // The receive may have come meanwhile, and the stage would only cost a copy.
    half.expects_partner = sends && look(half, true).is_awaited;
    if (!half.expects_partner) return true;
    half.segments.clear();
    half.stage = {};
    half.place = {};
    return true;
  }
  half.segments.clear();
  half.stage = {};
  half.place = {on_host ? Place::Kind::host_relay : Place::Kind::relay};
  if (!open_all(half, look(half, false))) half.place = {};
  return true;
}

void EarlySide::note_route(const PeerTransfer& half) {
  if (!half.choice) return;
  if (half.side == Side::receive)
    has_pulled_on_shared_gpu_ = half.choice->route == Route::ipc && !half.pushes &&
                                neighbour_->shares_gpu(half.server->context());
  if (half.choice->route != Route::ipc || half.pushes) return;
  if (!half.choice->through_host) {
    if (half.side == Side::send) detours_[{half.device_index, Side::send}].reset();
    return;
  }
  for (const RouteReason why : lasting_detours) {
    if (half.choice->reason != RouteChoice::of(why).reason) continue;
    if (half.side == Side::send) detours_[{half.device_index, Side::send}] = why;
    guess_detours(half, why);
  }
}

void EarlySide::note_push(const PeerTransfer& receive, std::uint8_t reach) {
  const auto* const why = std::ranges::find(lasting_detours, static_cast<RouteReason>(reach - 1));
  detours_[{receive.device_index, Side::receive}] =
      why != lasting_detours.end() ? std::optional(*why) : std::nullopt;
  if (why != lasting_detours.end()) guess_detours(receive, *why);
}

// Until they are known, the other ways are taken to be like this one.
void EarlySide::guess_detours(const PeerTransfer& half, RouteReason why) {
  for (const Side side : {Side::send, Side::receive})
    detours_.try_emplace({half.device_index, side}, why);
}

}  // namespace peerlane::transfer
