#pragma once

#include <map>
#include <memory>

#include "memory/pool.hpp"
#include "net/fabric.hpp"
#include "transfer/probe.hpp"

namespace peerlane::transfer {

/// A GPU whose memory the adapters have been seen to read and write, and its memory for stages,
/// which stays registered. Thread-safe. Its end may wait for running kernels.
class GpuDirect {
 public:
  /// Sends a probe out of the GPU and back through an adapter. Throws, and says why, if the GPU
  /// cannot be used so.
  GpuDirect(const std::shared_ptr<backend::Context>& gpu, net::Fabric& fabric,
            std::uint64_t stage_bytes);

  /// As `Fabric::register_gpu`.
  [[nodiscard]] net::RdmaRegionPtr register_memory(Extent extent) const;
  /// Null if there is no room. It calls no driver.
  [[nodiscard]] std::shared_ptr<std::byte> stage(std::uint64_t bytes) const;
  [[nodiscard]] const net::RdmaRegionPtr& stages() const noexcept { return stages_; }

  const bool needs_flush;

 private:
  void check(Address out, Address back);

  backend::Context& gpu_;
  net::Fabric& fabric_;
  const std::shared_ptr<memory::Pool> pool_;
  Probe probe_;
  net::RdmaRegionPtr stages_;
};

using GpuDirects = std::map<const backend::Context*, GpuDirect>;

}  // namespace peerlane::transfer
