#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transfer/peer/carrier.hpp"

namespace peerlane::transfer {

/// The `ucx` route of one connection. UCX is started by the first receive that wants it, on either
/// side, and a receive takes it only once a probe has come that way. Guarded by the hub's mutex.
class UcxLink {
 public:
  /// `token` is the connection's, and `timeout` bounds the start.
  UcxLink(Hub& hub, Carrier& carrier, Session& session, std::uint64_t token,
          std::chrono::nanoseconds timeout)
      : hub_(hub), carrier_(carrier), session_(session), token_(token), timeout_(timeout) {}

  /// Gives a ready receive its route, now or once UCX has started or failed.
  void choose(const PeerTransferPtr& receive);
  void take_address(const Frame& frame, std::string_view body);

  /// Whether chunks can be given to it.
  [[nodiscard]] bool is_connected() const noexcept { return own_ && other_; }
  /// Whether a half's chunks are better staged in its GPU's memory than in pinned memory.
  [[nodiscard]] bool stages_on_device(const PeerTransfer& half) const;

  /// Chunks are numbered from 1 in each direction, in the order of their `ucx_data` frames.
  void send(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done);
  void receive(std::uint64_t number, net::Fabric::Bytes bytes, net::Done done);

  void close();

 private:
  struct Sample;

  void open();
  void probe();
  void conclude(const Failure& failure);

  Hub& hub_;
  Carrier& carrier_;
  Session& session_;
  const std::uint64_t token_;
  const std::chrono::nanoseconds timeout_;

  bool was_opened_ = false;
  std::unique_ptr<net::Fabric::Port> port_;
  std::optional<net::Fabric::Opened> own_;
  std::shared_ptr<Sample> sample_;
  std::optional<std::string> other_;
  std::optional<bool> works_;  ///< Towards this side.
  std::vector<PeerTransferPtr> waiting_;
  std::shared_ptr<net::Done> deadline_;
};

}  // namespace peerlane::transfer
