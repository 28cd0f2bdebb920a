#pragma once

#include <peerlane/runtime.hpp>

#include <memory>
#include <vector>

#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

class IpcContext;
class UcxContext;

/// The list of transports to peers, and what each keeps for the whole runtime. A new transport
/// is a folder, and an entry here. Thread-safe.
class Transports {
 public:
  /// `sites` are those of its devices.
  Transports(const RuntimeOptions& options, std::span<const device::Site> sites,
             Worker& callback_thread);
  Transports(const Transports&) = delete;
  Transports& operator=(const Transports&) = delete;
  ~Transports();

  /// Whether the pools of such a runtime should make memory that peers can map.
  static bool exports(const RuntimeOptions& options) noexcept {
    return !options.name.empty() && options.limits.ipc_mappings > 0;
  }

  /// Before a connection through shared memory is agreed on. Throws if there can be none.
  void expect_channel();
  /// In place of `Transport::prepare`, for a half that is posted without a connection.
  void prepare_unconnected(PeerTransfer& half) const;
  /// Within the call that makes it.
  void prepare(Exposure& exposure) const;
  /// Those of one connection, the fastest first.
  std::vector<std::unique_ptr<Transport>> open(Link& link);

  void add_to(Stats& stats);
  /// Gives back the free stages.
  void shed() noexcept { staging_.shed(); }
  /// May wait for running kernels.
  void trim();
  /// Once all connections are closed: ends the threads.
  void stop();

 private:
  Staging staging_;
  const std::unique_ptr<IpcContext> ipc_;  ///< Null if it has no such route.
  const std::unique_ptr<UcxContext> ucx_;

 public:
  const std::uint64_t features;  ///< What this runtime offers, as `Frame::Feature`.
};

}  // namespace peerlane::transfer
