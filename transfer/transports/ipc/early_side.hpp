#pragma once

#include <bitset>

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
  /// Under the peer's lock, for a half that has ended: learns which route its device gets.
  void note_route(const PeerTransfer& half);

 private:
  /// What the peer's lock guards, as it is for one half.
  struct Look {
    const Neighbour* neighbour = nullptr;
    bool is_out_of_reach = false;
    bool is_awaited = false;
    bool has_pulled_on_shared_gpu = false;
    std::vector<Exporter::Item> lacking;
  };

  Look look(PeerTransfer& half, bool is_fresh);
  bool open_all(PeerTransfer& half, const Look& seen);
  bool stage(PeerTransfer& half);

  Link& link_;
  IpcContext& shared_;
  Staging& staging_;
  Exporter& exporter_;
  const std::shared_ptr<const Neighbour>& neighbour_;
  std::bitset<256> out_of_reach_;  ///< Devices whose last transfer could not take this route.
  bool has_pulled_on_shared_gpu_ = false;  ///< Of the last receive.
};

}  // namespace peerlane::transfer
