#pragma once

#include <peerlane/runtime.hpp>

#include <memory>
#include <mutex>
#include <vector>

#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

struct IpcThreads;
struct UcxContext;

/// The list of transports to peers, and what each keeps for the whole runtime. A new transport
/// is a folder, and an entry here. Thread-safe.
class Transports {
 public:
  /// `pinner` is a GPU's context, if the runtime has one.
  Transports(const RuntimeOptions& options, const std::shared_ptr<backend::Context>& pinner);
  Transports(const Transports&) = delete;
  Transports& operator=(const Transports&) = delete;
  ~Transports();

  /// Whether the pools of such a runtime should make memory that peers can map.
  static bool exports(const RuntimeOptions& options) noexcept {
    return !options.name.empty() && options.limits.ipc_mappings > 0;
  }

  /// Before a connection through shared memory is agreed on. Throws if there can be none.
  void expect_channel();
  /// Those of one connection, the fastest first.
  std::vector<std::unique_ptr<Transport>> open(Link& link);

  void add_to(Stats& stats);
  void trim() noexcept { staging_.trim(); }
  /// Once all connections are closed: ends the threads.
  void stop();

  const std::uint64_t features;  ///< What this runtime offers, as `Frame::Feature`.

 private:
  Staging staging_;
  std::mutex mutex_;
  std::unique_ptr<IpcThreads> ipc_;
  const std::unique_ptr<UcxContext> ucx_;
};

}  // namespace peerlane::transfer
