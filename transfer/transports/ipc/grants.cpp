#include "transfer/transports/ipc/grants.hpp"

#include "transfer/transports/ipc/place.hpp"

namespace peerlane::transfer {

void Grants::add(const ExposurePtr& exposure) {
  const std::optional<std::uint64_t> claim = claims_.grant_lasting();
  if (!claim) return;
  const Grant& grant =
      grants_[exposure->id] = {exposure, place_of(exposure->segments, exposure->view), *claim,
                               exporter_.hold_segments(*exposure)};
  link_.session.send_place(grant.place, exposure->device_index);
  link_.session.send_frame({.type = Frame::Type::exposed,
                            .writable = exposure->writable,
                            .serial = exposure->id,
                            .first = *claim,
                            .second = exposure->view.size()});
}

void Grants::withdraw(std::uint64_t id) {
  const auto grant = grants_.extract(id);
  if (grant.empty()) return;
  claims_.withdraw_lasting(grant.mapped().claim, grant.mapped().exposure);
  link_.session.send_frame({.type = Frame::Type::withdrawn, .serial = id});
}

std::optional<Exporter::Source> Grants::source_of(std::uint64_t id) const {
  const auto found = grants_.find(id);
  if (found == grants_.end()) return {};
  const Exposure& exposure = *found->second.exposure;
  return Exporter::Source{*exposure.server, found->second.place, exposure.segments, exposure.view};
}

void Grants::close() {
  for (const auto& [id, grant] : std::exchange(grants_, {}))
    claims_.withdraw_lasting(grant.claim, grant.exposure);
}

}  // namespace peerlane::transfer
