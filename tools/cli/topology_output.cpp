#include "tools/cli/topology_output.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/topology.hpp"

namespace peerlane::cli {
namespace {

/// `0-3,8`.
std::string as_ranges(const std::vector<unsigned>& numbers) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? fmt::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ","));
}

/// A row for each GPU, and a column for each GPU and adapter that it has a link to.
void print_links(const Json& links) {
  Json rows = Json::object();
  std::vector<std::string> columns;
  for (const char* end : {"from", "to"}) {
    for (const Json& link : links) {
      if (std::ranges::count(columns, link.at(end).get<std::string>()) == 0)
        columns.push_back(link.at(end));
      rows[link.at("from").get<std::string>()][link.at("to").get<std::string>()] =
          link.at("distance");
    }
  }
  fmt::print("\n{:<8} {:<8}\n", "link", fmt::join(columns, " "));
  for (const auto& [from, row] : rows.items()) {
    std::vector<std::string> cells(columns.size());
    for (std::size_t i = 0; i < cells.size(); ++i) cells[i] = row.value(columns[i], "-");
    fmt::print("{:<8} {:<8}\n", from, fmt::join(cells, " "));
  }
  fmt::print(
      "Over PCIe: PIX one switch, PXB several, PHB one host bridge, NODE two, SYS across NUMA "
      "nodes.\n");
}

}  // namespace

void add_place(Json& device, const std::string& pci_address) {
  const std::optional<unsigned> node = Topology().numa_node(pci_address);
  device["pci_address"] = pci_address.empty() ? Json() : Json(pci_address);
  device["numa_node"] = node ? Json(*node) : Json();
}

std::string place_columns(const Json& device) {
  const Json& address = device.at("pci_address");
  const Json& node = device.at("numa_node");
  return fmt::format("{:<13} {:<4}", address.is_null() ? "-" : address.get<std::string>(),
                     node.is_null() ? "-" : node.dump());
}

Json describe_adapters() {
  Json adapters = Json::array();
  for (const RdmaAdapter& adapter : Topology().rdma_adapters()) {
    Json described = {
        {"name", adapter.name}, {"accessible", adapter.accessible}, {"ports", Json::array()}};
    add_place(described, adapter.pci_address);
    for (const RdmaPort& port : adapter.ports)
      described["ports"].push_back({{"number", port.number},
                                    {"state", port.state},
                                    {"link_layer", port.link_layer},
                                    {"gigabits_per_second", port.gigabits_per_second}});
    adapters.push_back(std::move(described));
  }
  return adapters;
}

std::string summarize_ports(const Json& adapter) {
  std::vector<std::string> parts;
  for (const Json& port : adapter.at("ports"))
    parts.push_back(fmt::format("port {} {}, {}, {:g} Gb/s", port.at("number").get<unsigned>(),
                                port.at("state").get<std::string>(),
                                port.at("link_layer").get<std::string>(),
                                port.at("gigabits_per_second").get<double>()));
  if (!adapter.at("accessible").get<bool>())
    parts.emplace_back("this process cannot open it in /dev/infiniband");
  return fmt::format("{}", fmt::join(parts, "; "));
}

Json describe_topology(const Json& devices) {
  const Topology topology;
  Json nodes = Json::array();
  for (const unsigned node : topology.numa_nodes())
    nodes.push_back({{"node", node}, {"cpus", as_ranges(topology.cpus(node))}});

  const Json adapters = describe_adapters();
  Json links = Json::array();
  for (const Json& from : devices) {
    for (const Json* list : {&devices, &adapters}) {
      for (const Json& to : *list) {
        if (&from == &to || from.at("pci_address").is_null() || to.at("pci_address").is_null())
          continue;
        const PciDistance distance = topology.distance(from.at("pci_address").get<std::string>(),
                                                       to.at("pci_address").get<std::string>());
        links.push_back(
            {{"from", from.at("name")}, {"to", to.at("name")}, {"distance", to_string(distance)}});
      }
    }
  }
  return {{"numa_nodes", nodes}, {"adapters", adapters}, {"links", links}};
}

void print_topology(const Json& topology) {
  fmt::print("\n");
  for (const Json& node : topology.at("numa_nodes")) {
    // A GPU's own memory may be a node, and there can be dozens of those.
    if (const std::string cpus = node.at("cpus"); !cpus.empty())
      fmt::print("NUMA node {}: processors {}\n", node.at("node").get<unsigned>(), cpus);
  }
  if (topology.at("adapters").empty()) {
    fmt::print("No RDMA adapter.\n");
  } else {
    fmt::print("\n{:<12} {:<13} {:<4} {}\n", "adapter", "pci", "numa", "ports");
  }
  for (const Json& adapter : topology.at("adapters"))
    fmt::print("{:<12} {} {}\n", adapter.at("name").get<std::string>(), place_columns(adapter),
               summarize_ports(adapter));
  if (!topology.at("links").empty()) print_links(topology.at("links"));
}

}  // namespace peerlane::cli
