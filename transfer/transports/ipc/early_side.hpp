#pragma once

#include <map>

#include "transfer/transports/ipc/exporter.hpp"
#include "transfer/transports/staging.hpp"

namespace peerlane::transfer {

/// Gives a half a place that its partner can map, within the half's own call. The partner then
/// needs no further call of the driver's from this process.
class EarlySide {
 public:
  /// `neighbour` is set, under the peer's lock, once that is known.
  EarlySide(Link& link, IpcContext& shared, Staging& staging, Exporter& exporter,
            const std::shared_ptr<const Neighbour>& neighbour)
      : link_(link),
        shared_(shared),
        staging_(staging),
        exporter_(exporter),
        neighbour_(neighbour) {}

  /// As `Transport::prepare`.
  bool prepare(PeerTransfer& half);
  /// In its place, for a send to a peer that is not connected yet, or for a put that the owner is
  /// to pull.
  static void prepare_unconnected(PeerTransfer& send);

  // Under the peer's lock. They learn whether a late side reaches the memory of the half's device.
  /// Whether the last one could not.
  [[nodiscard]] bool expects_detour(const PeerTransfer& half) const {
    const auto found = detours_.find({half.device_index, half.side});
    return found != detours_.end() && found->second;
  }
  /// For a half that has ended.
  void note_route(const PeerTransfer& half);
  /// For a receive that was pushed to, or could not be. `reach` is as the sender's frame has it.
  void note_push(const PeerTransfer& receive, std::uint8_t reach);

 private:
  /// What the peer's lock guards, as it is for one half.
  struct Look {
    const Neighbour* neighbour = nullptr;
    std::optional<RouteReason> detour;
    bool is_awaited = false;
    bool has_pulled_on_shared_gpu = false;
    std::vector<Exporter::Item> lacking;
  };

  Look look(PeerTransfer& half, bool is_fresh);
  bool open_all(PeerTransfer& half, const Look& seen);
  bool stage(PeerTransfer& half, bool on_host);
  void guess_detours(const PeerTransfer& half, RouteReason why);

  Link& link_;
  IpcContext& shared_;
  Staging& staging_;
  Exporter& exporter_;
  const std::shared_ptr<const Neighbour>& neighbour_;
  /// For a device and its side: why the last partner could not reach its memory, or nothing.
  std::map<std::pair<std::size_t, Side>, std::optional<RouteReason>> detours_;
  bool has_pulled_on_shared_gpu_ = false;  ///< Of the last receive.
};

}  // namespace peerlane::transfer
