#pragma once

#include <peerlane/runtime.hpp>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "transfer/transports/ucx/adapters.hpp"
#include "transfer/transports/ucx/regions.hpp"

namespace peerlane::transfer {

/// What the `ucx` transports of all of a runtime's peers share. It starts UCX with the runtime,
/// since the first registration of a GPU's memory is not safe beside the application's launches.
/// Thread-safe.
class UcxContext {
 public:
  UcxContext(const RuntimeOptions& options, std::span<const device::Site> sites, Staging& memory);

  /// The `Frame::Feature`s that it offers.
  [[nodiscard]] std::uint64_t features() const noexcept;
  [[nodiscard]] bool has_adapter() const noexcept { return has_adapter_; }
  /// Why it has not started, if so. The log tells once what lies behind that.
  [[nodiscard]] std::optional<RouteReason> obstacle() const noexcept { return obstacle_; }
  void log_obstacle();

  // Only if it has started.
  [[nodiscard]] net::Fabric& fabric() const noexcept { return *fabric_; }
  [[nodiscard]] RdmaRegions& regions() noexcept { return *regions_; }
  /// Null for a GPU without GPUDirect, of which the log then tells once, and for `host`.
  const GpuDirect* gpu_direct(const backend::Context& device);
  /// What each peer reads first.
  [[nodiscard]] const net::RdmaRegion& probe() const noexcept { return *probe_; }
  [[nodiscard]] const std::vector<std::uint64_t>& probe_words() const noexcept { return words_; }

  void trim();
  /// Ends its threads. A call of the application's may still be preparing a half.
  void stop();

  Staging& staging;

 private:
  struct Gpu {
    std::shared_ptr<backend::Context> context;
    NearestAdapters nearest;
    std::string lack{};  ///< Why it has no GPUDirect.
  };

  void start(const RuntimeOptions& options, const std::string& transports);
  void find_gpus(std::span<const device::Site> sites, std::span<const RdmaAdapter> adapters);
  void check_gpus(std::uint64_t stage_bytes);
  void warn_once(const std::string& text);

  const Topology topology_;
  bool has_adapter_ = false;
  std::optional<RouteReason> obstacle_;
  Failure cause_;  ///< Of that.
  std::vector<Gpu> gpus_;
  std::vector<std::uint64_t> words_;
  std::unique_ptr<net::Fabric> fabric_;
  net::RdmaRegionPtr probe_;
  GpuDirects gpu_directs_;
  std::optional<RdmaRegions> regions_;
  std::mutex mutex_;
  std::set<std::string> warnings_;
};

}  // namespace peerlane::transfer
