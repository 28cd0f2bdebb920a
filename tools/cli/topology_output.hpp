// A machine's NUMA nodes, RDMA adapters and the links between its devices, for people and as JSON.
#pragma once

#include "tools/cli/output.hpp"

namespace peerlane::cli {

Json describe_adapters();
/// Of one of those: `port 1 ACTIVE, InfiniBand, 200 Gb/s`.
std::string summarize_ports(const Json& adapter);

/// `numa_nodes`, `adapters` and `links`. `devices` is a list of what `to_json` gives.
Json describe_topology(const Json& devices);
void print_topology(const Json& topology);

/// Adds `pci_address` and `numa_node`, each of which may be null.
void add_place(Json& device, const std::string& pci_address);
/// Those two, as columns.
std::string place_columns(const Json& device);

}  // namespace peerlane::cli
