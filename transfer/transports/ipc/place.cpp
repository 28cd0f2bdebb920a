#include "transfer/transports/ipc/place.hpp"

#include <boost/container_hash/hash.hpp>

namespace peerlane::transfer {

Place place_of(const memory::Registrations& segments, const Selection& view) {
  if (segments.empty()) return {};
  if (!view.pattern)
    return {.kind = Place::Kind::segment,
            .id = segments[0].id,
            .offset = view.range.begin - segments[0].extent.begin};
  // The application may have put other memory at the same addresses, which makes it another layout.
  std::size_t id = view.pattern->identity;
  for (const memory::Registration& range : segments) {
    if (range.application) boost::hash_combine(id, range.id);
  }
  return {.kind = Place::Kind::layout, .id = id, .offset = view.range.begin};
}

bool is_relayed(const PeerTransfer& half) {
  if (!half.choice->through_host) return half.choice->relayed;
  const Place& early = half.pushes == (half.side == Side::send) ? half.partners_place : half.place;
  return early.kind != Place::Kind::host_stage && half.view.size() > 0;
}

bool needs_loan(const memory::Registrations& segments) {
  return std::ranges::any_of(segments, [](const auto& range) { return range.owner != nullptr; });
}

bool may_map(const memory::Registrations& segments, const Neighbour* neighbour, Loans& loans,
             std::uint64_t max_lent) {
  // The driver opens no IPC handle in the process that made it.
  return !needs_loan(segments) ||
         (neighbour != nullptr && neighbour->board && !neighbour->is_this_process &&
          loans.may_lend({segments.data(), segments.size()}, max_lent));
}

}  // namespace peerlane::transfer
