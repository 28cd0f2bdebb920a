// Which of the machine's RDMA adapters a runtime uses.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/topology.hpp"

namespace peerlane::transfer {

/// Those that this process may open, with only their active ports, and none that has no such port.
std::vector<RdmaAdapter> usable_adapters(const Topology& topology);

struct NearestAdapters {
  std::vector<std::string> ports;  ///< As `mlx5_0:1`.
  PciDistance distance = PciDistance::unknown;
};

/// All those of `adapters` that are nearest to the GPU at that address.
NearestAdapters nearest_adapters(const Topology& topology, std::span<const RdmaAdapter> adapters,
                                 const std::string& gpu);

}  // namespace peerlane::transfer
