#include "transfer/transports/ucx/adapters.hpp"

namespace peerlane::transfer {

std::vector<RdmaAdapter> usable_adapters(const Topology& topology) {
  std::vector<RdmaAdapter> all = topology.rdma_adapters();
  for (RdmaAdapter& adapter : all)
    std::erase_if(adapter.ports, [](const RdmaPort& port) { return !port.active(); });
  std::erase_if(all,
                [](const RdmaAdapter& each) { return !each.accessible || each.ports.empty(); });
  return all;
}

NearestAdapters nearest_adapters(const Topology& topology, std::span<const RdmaAdapter> adapters,
                                 const std::string& gpu) {
  NearestAdapters nearest;
  for (const RdmaAdapter& adapter : adapters) {
    const PciDistance distance = topology.distance(gpu, adapter.pci_address);
    if (distance > nearest.distance) continue;
    if (distance < nearest.distance) nearest = {{}, distance};
    for (const RdmaPort& port : adapter.ports)
      nearest.ports.push_back(adapter.name + ':' + std::to_string(port.number));
  }
  return nearest;
}

}  // namespace peerlane::transfer
