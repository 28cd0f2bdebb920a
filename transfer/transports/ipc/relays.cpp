#include "transfer/transports/ipc/relays.hpp"

namespace peerlane::transfer {
namespace {

constexpr std::uint64_t slot_unit = 256;

std::size_t owners_device(const PeerTransfer& send) {
  return send.pushes ? send.partners_place.device : send.device_index;
}

}  // namespace

// The copy engines cannot take a pinned view, and the host would leave the steps of its call
// unused.
void copy_shared(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Selection shared,
                 bool is_across, std::function<void()> then) {
  half->choice->through_host
      ? copy_with_shared_host(link, half, offset, shared.range, std::move(then))
      : copy_on_device(link, half, offset, std::move(shared), is_across, std::move(then));
}

std::uint64_t Relays::chunk_bytes(Extent relay, bool shares_gpu) {
  require_frame(relay.size() >= 2 * small_bytes, "a relay of {} bytes", relay.size());
  return (relay.size() - small_bytes) / (shares_gpu ? 1 : 4);
}

std::optional<std::uint64_t> Relays::Track::find_room(std::uint64_t bytes) const {
  if (slots.empty()) return places.begin;
  const std::uint64_t oldest = slots.front().place.begin;
  const std::uint64_t next = slots.back().place.end;
  if (next + bytes <= (next > oldest ? places.end : oldest)) return next;
  return next > oldest && places.begin + bytes <= oldest ? std::optional(places.begin)
                                                         : std::nullopt;
}

bool Relays::Track::free(std::uint64_t place) {
  const auto slot = std::find_if(slots.begin(), slots.end(),
                                 [&](const Slot& each) { return each.place.begin == place; });
  if (slot == slots.end()) return false;
  slot->is_free = true;
  while (!slots.empty() && slots.front().is_free) slots.pop_front();
  return true;
}

void Relays::add(PeerTransferPtr send, std::shared_ptr<const backend::Mapping> memory,
                 bool is_across, bool shares_gpu) {
  require_frame(memory && send->view.size() > 0, "a relay that it never asked for");
  const std::uint64_t bytes = memory->extent().size();
  Relay& relay =
      relays_
          .try_emplace(id_of(owners_device(*send), send->pushes, send->choice->through_host), bytes)
          .first->second;
  require_frame(bytes == relay.large.places.end && chunk_bytes(memory->extent(), shares_gpu) > 0,
                "a relay that has changed");
  // More of the small ones than fit there may as well wait with the large.
  const bool is_small =
      send->view.size() <= device::max_small_bytes && relay.small.sends.size() < 8;
  (is_small ? relay.small : relay.large)
      .sends.add(
          std::make_shared<Send>(Send{std::move(send), std::move(memory), is_across, shares_gpu}));
  flush();
}

void Relays::flush() {
  for (auto& [id, relay] : relays_) {
    for (Track* track : {&relay.small, &relay.large}) {
      track->sends.pump(
          [](const Send& send) { return chunk_bytes(send.memory->extent(), send.shares_gpu); },
          [&](const Send&, std::uint64_t, std::uint64_t bytes) {
            return track->find_room(bytes).has_value();
          },
          [&](const auto& send, std::uint64_t offset, std::uint64_t bytes) {
            start_chunk(*track, send, offset, bytes);
          });
    }
  }
}

void Relays::start_chunk(Track& track, const std::shared_ptr<Send>& send, std::uint64_t offset,
                         std::uint64_t bytes) {
  if (send->half->session == nullptr) return;
  const std::uint64_t place = *track.find_room(bytes);
  track.slots.push_back({{place, place + round_up(bytes, slot_unit)}});
  const Address start = send->memory->extent().begin + place;
  ++send->half->chunks;
  copy_shared(link_, send->half, offset, {{start, start + bytes}}, send->is_across,
              [this, &track, send, offset, place] {
                const PeerTransfer& half = *send->half;
                if (half.session == nullptr) return void(track.free(place));
                link_.session.send_frame(
                    {.type = Frame::Type::relayed,
                     .kind = send->shares_gpu ? std::uint8_t{1} : std::uint8_t{0},
                     .pushes = half.pushes,
                     .staged = half.choice->through_host,
                     .serial = half.serial,
                     .first = offset,
                     .second = place},
                    std::string(1, static_cast<char>(owners_device(half))));
              });
}

void Relays::take_drained(const Frame& frame, std::string_view body) {
  const auto found =
      body.size() == 1
          ? relays_.find(id_of(static_cast<std::uint8_t>(body[0]), frame.pushes, frame.staged))
          : relays_.end();
  require_frame(found != relays_.end() &&
                    (frame.second < small_bytes ? found->second.small : found->second.large)
                        .free(frame.second),
                "the end of a chunk that was not relayed");
}

}  // namespace peerlane::transfer
