#include "transfer/transports/stage.hpp"

#include "memory/host_copy.hpp"
#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {
namespace {

void copy_stage(Link& link, const PeerTransferPtr& half, std::uint64_t offset, std::uint64_t bytes,
                std::function<void()> then) {
  const Address start = address_of(half->stage.memory.get()) + offset;
  const Extent part{start, start + bytes};
  switch (half->stage.kind) {
    case Stage::Kind::pinned: return copy_with_host(link, half, offset, part, std::move(then));
    case Stage::Kind::on_device:
      return copy_on_device(link, half, offset, {part}, false, std::move(then));
    case Stage::Kind::shared_pinned:
      return copy_with_shared_host(link, half, offset, part, std::move(then));
  }
}

std::uint64_t count_pieces(const Link& link, const PeerTransfer& half) {
  return (half.view.size() - 1) / piece_bytes(link, half) + 1;
}

}  // namespace

device::Move plan_on_device(const PeerTransfer& half, Selection own, Selection other,
                            bool is_across) {
  const device::Copier& copier = half.server->copier;
  device::Link link = copier.link_of(half.ends());
  if (link == device::Link::local && is_across) link = device::Link::peer;
  device::Move move{std::move(own), std::move(other), half.ends(), {}};
  if (half.side == Side::send) std::swap(move.to, move.from);
  move.plan = copier.plan(move.to, move.from, link);
  move.crosses_link = link != device::Link::local;
  return move;
}

void copy_on_device(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Selection other,
                    bool is_across, std::function<void()> then) {
  Selection own = half->view.part(offset, other.size());
  device::Move move = plan_on_device(*half, std::move(own), std::move(other), is_across);
  move.done = link.tracked(half, std::move(then));
  half->submit(std::move(move));
}

void copy_with_host(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Extent pinned,
                    std::function<void()> then) {
  net::Done done = link.tracked(half, std::move(then));
  const bool sends = half->side == Side::send;
  const Selection part = half->view.part(offset, pinned.size());
  if (!half->reach.is_pinned && part.size() > 0) {
    device::Move move =
        half->server->staging_move(sends ? device::Direction::download : device::Direction::upload,
                                   part, pinned.begin, std::move(done));
    move.may_gather = half->view.size() <= device::max_small_bytes;
    // The call waits for the engine, which would slow a stream of sends.
    if (half->hold_view && half->is_in_call && link.session.sends.open_count() == 1 &&
        half->stage.is_pinned()) {
      move.hold_ends = [&hold_view = half->hold_view, stage = half->stage.memory] {
        return [stage, let_go = hold_view()] { let_go(); };
      };
    }
    return half->submit(std::move(move), half->view.size() == part.size() ? &link : nullptr);
  }
  link.context.network->post([part, pinned, sends, done = std::move(done)] {
    sends ? memory::copy_now({pinned}, part) : memory::copy_now(part, {pinned});
    done({});
  });
}

// For a pinned view, `copy_with_host` would leave the step of the half's call unused.
void copy_with_shared_host(Link& link, const PeerTransferPtr& half, std::uint64_t offset,
                           Extent shared, std::function<void()> then) {
  half->reach.is_pinned && half->server->has_steps()
      ? copy_on_device(link, half, offset, {shared}, true, std::move(then))
      : copy_with_host(link, half, offset, shared, std::move(then));
}

std::uint64_t piece_bytes(const Link& link, const PeerTransfer& half) {
  constexpr std::uint64_t max_pieces = 32;
  const std::uint64_t chunk = link.terms.chunk_bytes;
  return half.stage.is_lent() ? half.view.size()
                              : chunk * (half.view.size() / max_pieces / chunk + 1);
}

void fill_stage(Link& link, const PeerTransferPtr& send) {
  Stage& stage = send->stage;
  const std::uint64_t piece = piece_bytes(link, *send);
  stage.has_begun = true;
  stage.progress.resize(count_pieces(link, *send));
  for (std::uint64_t offset = 0; offset < send->view.size(); offset += piece) {
    copy_stage(link, send, offset, std::min(piece, send->view.size() - offset),
               [half = send.get(), index = offset / piece] {
                 if (half->session == nullptr) return;
                 half->stage.progress[index] = 1;
                 if (half->stage.on_piece) half->stage.on_piece();
                 if (half->stage.is_lent()) half->session->ready(*half);
               });
  }
}

void reserve_for_stage(const Link& link, PeerTransfer& half) {
  if (half.side == Side::send && half.stage && !half.stage.has_begun)
    half.reserve_seats(half.seats.size() + count_pieces(link, half));
}

void drain_stage(Link& link, const PeerTransferPtr& receive, std::uint64_t offset,
                 std::uint64_t bytes) {
  copy_stage(link, receive, offset, bytes, [] {});
}

}  // namespace peerlane::transfer
