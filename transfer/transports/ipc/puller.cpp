#include "transfer/transports/ipc/puller.hpp"

#include "transfer/transports/ipc/exporter.hpp"

namespace peerlane::transfer {

void Puller::serve(const PeerTransferPtr& receive) {
  receive->transport_state = std::make_unique<Pull>();
  advance(receive);
}

void Puller::advance(const PeerTransferPtr& receive) {
  Pull& pull = Pull::of(*receive);
  const std::uint8_t device = receive->source.device;
  if (!pull.device) pull.device = imports_.need(receive, Frame::Ask::device, device);
  if (pull.awaited > 0) return;
  if (pull.device->obstacle) return link_.decline(Route::ipc, receive, *pull.device->obstacle);
  const RouteReason mapped =
      pull.device->is_across ? RouteReason::mapped_across : RouteReason::mapped;
  if (receive->view.size() == 0) {
    session_.receives.go(*receive, mapped);
    return session_.receives.pulled(*receive);
  }

  if (std::optional<Selection> from = pull.relayed ? std::nullopt : find_source(receive)) {
    device::Move move = plan(*receive, receive->view, std::move(*from));
    if (!receive->server->copier.check(move.plan)) {
      receive->mover = move.plan.shared_runs > 0 ? Mover::kernel : move.plan.mover;
      move.done = link_.tracked(receive, [this, half = receive.get()] {
        if (half->session != nullptr) session_.receives.pulled(*half);
      });
      receive->server->move(std::move(move));
      return session_.receives.go(*receive, mapped);
    }
    pull.relayed = RouteReason::too_scattered;
  }
  if (!pull.relayed) return;

  pull.layout = nullptr;
  pull.segments.clear();
  if (!pull.relay) pull.relay = imports_.need(receive, Frame::Ask::relay, device);
  if (pull.awaited > 0) return;
  pull.relay->obstacle ? link_.decline(Route::ipc, receive, *pull.relay->obstacle)
                       : session_.receives.go(*receive, *pull.relayed);
}

std::optional<Selection> Puller::find_source(const PeerTransferPtr& receive) {
  Pull& pull = Pull::of(*receive);
  const Source& source = receive->source;
  const auto relay = [&](RouteReason why) {
    pull.relayed = why;
    return std::nullopt;
  };
  std::span<const std::uint64_t> ids(&source.id, 1);
  if (source.kind == Source::Kind::layout) {
    if (!pull.layout) pull.layout = imports_.need(receive, Frame::Ask::layout, source.id);
    if (pull.awaited > 0) return {};
    if (pull.layout->obstacle) return relay(*pull.layout->obstacle);
    ids = pull.layout->layout->segment_ids();
  } else if (source.kind != Source::Kind::segment) {
    return relay(RouteReason::unexportable);
  }

  while (pull.segments.size() < ids.size()) {
    ImportPtr segment = imports_.need(receive, Frame::Ask::segment, ids[pull.segments.size()]);
    if (!segment) return relay(RouteReason::mapping_limit);
    pull.segments.push_back(std::move(segment));
  }
  if (pull.awaited > 0) return {};
  boost::container::small_vector<Extent, 1> extents;
  for (const ImportPtr& segment : pull.segments) {
    if (segment->obstacle) return relay(*segment->obstacle);
    extents.push_back(segment->mapping->extent());
  }
  if (!pull.layout) return part_of({extents[0]}, source.offset, receive->view.size());

  // While its segments stay where they are, the view and its table on the GPU serve again.
  Import& layout = *pull.layout;
  if (!std::ranges::equal(extents, layout.view_segments)) {
    layout.view = layout.layout->within({extents.data(), extents.size()});
    layout.view_segments.assign(extents.begin(), extents.end());
  }
  return part_of(layout.view, source.offset, receive->view.size());
}

device::Move Puller::plan(const PeerTransfer& receive, Selection to, Selection from) {
  const device::Copier& copier = receive.server->copier;
  device::Link link = copier.link_of(receive.ends());
  if (link == device::Link::local && Pull::of(receive).device->is_across) link = device::Link::peer;
  const device::Plan plan = copier.plan(to, from, link);
  return {std::move(to), std::move(from), receive.ends(), plan, &receive.is_over};
}

void Puller::take_relayed(const Frame& frame, std::string_view body) {
  const auto drained = [this, place = frame.second, device = std::string(body)] {
    session_.send_frame({.type = Frame::Type::drained, .second = place}, device);
  };
  const PeerTransferPtr receive = session_.receives.receive_of(frame.serial, Route::ipc);
  if (!receive) return drained();
  require_frame(receive->choice->relayed, "a chunk of what is not relayed");
  const Extent relay = Pull::of(*receive).relay->mapping->extent();
  require_frame(relay.size() > relay_small_bytes, "a relay of {} bytes", relay.size());
  const std::uint64_t bytes = note_arrival(*receive, frame.first, relay_chunk_bytes(relay.size()));
  device::Move move =
      plan(*receive, receive->view.part(frame.first, bytes), part_of({relay}, frame.second, bytes));
  move.done = link_.tracked(receive, [this, half = receive.get(), drained] {
    drained();
    if (completes(*half)) session_.receives.pulled(*half);
  });
  receive->server->move(std::move(move));
}

}  // namespace peerlane::transfer
