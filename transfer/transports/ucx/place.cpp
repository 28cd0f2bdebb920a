#include "transfer/transports/ucx/place.hpp"

namespace peerlane::transfer {

Extent bounds_for_rdma(const Selection& view) {
  constexpr std::uint64_t shortest_run = 16 << 10;
  if (!view.pattern) return view.range;
  if (view.size() == 0 || view.runs() > view.size() / shortest_run) return {};
  Extent bounds{~Address{0}, 0};
  unsigned short_runs = 0;
  view.for_each_run([&](Extent run) {
    bounds = {std::min(bounds.begin, run.begin), std::max(bounds.end, run.end)};
    short_runs += run.size() < shortest_run ? 1U : 0U;
  });
  return short_runs <= 2 ? bounds : Extent{};  // A slice cuts its first run and its last.
}

std::optional<RdmaPlace> RdmaPlace::of(const PeerTransfer& half) {
  if (!half.region) return {};
  const auto is_held = [&](Extent bytes) {
    return !bytes.empty() && half.region->extent.contains(bytes);
  };
  if (half.stage) {
    const Selection stage = packed(half.view, address_of(half.stage.memory.get()));
    if (!half.stage.is_lent()) return {};
    if (is_held(stage.range)) return RdmaPlace{stage, false};
  }
  if (is_held(bounds_for_rdma(half.view))) return RdmaPlace{half.view, true};
  return {};
}

std::shared_ptr<void> hold_unsettled(Link& link, net::Fabric& fabric, const PeerTransferPtr& half) {
  return {nullptr, [&fabric, ended = link.tracked(half, [] {})](void*) mutable {
            fabric.post([ended = std::move(ended)] { ended({}); });
          }};
}

}  // namespace peerlane::transfer
