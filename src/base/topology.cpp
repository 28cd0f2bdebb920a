#include "base/topology.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"

namespace peerlane {
namespace {

namespace fs = std::filesystem;

/// Above the kernel's own limit on processors.
constexpr unsigned max_index = 1U << 16;

std::string first_line(const fs::path& file) {
  std::string text;
  attempt([&] { text = read_file(file); });
  return text.substr(0, text.find('\n'));
}

std::vector<fs::path> entries(const fs::path& folder) {
  std::vector<fs::path> found;
  attempt([&] { found.assign(fs::directory_iterator(folder), fs::directory_iterator()); });
  std::ranges::sort(found);
  return found;
}

template <class Number>
std::optional<Number> leading_number(std::string_view text) {
  Number number{};
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return {};
  return number;
}

/// The numbers of a list like `0-3,8,10-11`.
std::vector<unsigned> expand(std::string_view list) {
  std::vector<unsigned> numbers;
  while (!list.empty()) {
    const std::string_view range = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), range.size() + 1));
    const auto first = leading_number<unsigned>(range);
    const auto last = leading_number<unsigned>(range.substr(range.find('-') + 1));
    if (!first || !last || *last >= max_index) return {};
    for (unsigned number = *first; number <= *last; ++number) numbers.push_back(number);
  }
  return numbers;
}

/// As sysfs spells it; empty if it is no PCI address.
std::string normalized(std::string_view address) {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;
  // NOLINTNEXTLINE(cert-err34-c): the widths rule out an overflow.
  if (std::sscanf(std::string(address).c_str(), "%8x:%2x:%2x.%1x", &domain, &bus, &device,
                  &function) != 4) {
    return {};
  }
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, device, function);
}

/// The host bridge, such as `pci0000:00`, then each PCI device on the way down to `device`.
std::vector<std::string> pci_path(const fs::path& device) {
  std::error_code ignored;
  std::vector<std::string> path;
  for (const std::string part : fs::canonical(device, ignored)) {
    const bool host_bridge = part.starts_with("pci") && part.find(':') != std::string::npos;
    if (path.empty() ? host_bridge : !normalized(part).empty()) path.push_back(part);
  }
  return path;
}

RdmaPort read_port(const fs::path& folder) {
  const std::string state = first_line(folder / "state");  // Such as `4: ACTIVE`.
  return {.number = leading_number<unsigned>(folder.filename().string()).value_or(0),
          .state = state.substr(state.find(' ') + 1),
          .link_layer = first_line(folder / "link_layer"),
          .gigabits_per_second = leading_number<double>(first_line(folder / "rate")).value_or(0)};
}

}  // namespace

std::string_view to_string(PciDistance distance) noexcept {
  constexpr std::array names{"PIX", "PXB", "PHB", "NODE", "SYS", "unknown"};
  return names[static_cast<std::size_t>(distance)];
}

Topology::Topology() : Topology(environment("PEERLANE_TOPOLOGY_ROOT")) {}

Topology::Topology(std::string root) : root_(std::move(root)) {}

std::string Topology::pci_folder(std::string_view pci_address) const {
  return root_ + "/sys/bus/pci/devices/" + normalized(pci_address);
}

std::optional<unsigned> Topology::numa_node(std::string_view pci_address) const {
  // The kernel writes -1 where the firmware does not say.
  return leading_number<unsigned>(first_line(pci_folder(pci_address) + "/numa_node"));
}

std::vector<unsigned> Topology::numa_nodes() const {
  return expand(first_line(root_ + "/sys/devices/system/node/online"));
}

unsigned Topology::nodes_with_cpus() const {
  return static_cast<unsigned>(
      std::ranges::count_if(numa_nodes(), [this](unsigned node) { return !cpus(node).empty(); }));
}

std::vector<unsigned> Topology::cpus(unsigned numa_node) const {
  return expand(
      first_line(fmt::format("{}/sys/devices/system/node/node{}/cpulist", root_, numa_node)));
}

PciDistance Topology::distance(std::string_view one, std::string_view other) const {
  const std::vector<std::string> a = pci_path(pci_folder(one));
  const std::vector<std::string> b = pci_path(pci_folder(other));
  if (a.empty() || b.empty()) return PciDistance::unknown;
  if (a == b) return PciDistance::pix;

  // A virtual machine may hang the devices of several nodes from one host bridge.
  const auto node_a = numa_node(one);
  const auto node_b = numa_node(other);
  if (node_a && node_b && node_a != node_b) return PciDistance::sys;

  const auto [rest_a, rest_b] = std::ranges::mismatch(a, b);
  const auto shared = rest_a - a.begin();
  if (shared == 0) return PciDistance::node;
  if (shared == 1) return PciDistance::phb;
  // Below a switch's upstream port come one of its downstream ports, and the device.
  return a.end() - rest_a <= 2 && b.end() - rest_b <= 2 ? PciDistance::pix : PciDistance::pxb;
}

std::vector<RdmaAdapter> Topology::rdma_adapters() const {
  std::vector<std::string> accessible;
  for (const fs::path& verbs : entries(root_ + "/sys/class/infiniband_verbs")) {
    const fs::path file = root_ + "/dev/infiniband/" + verbs.filename().string();
    if (access(file.c_str(), R_OK | W_OK) == 0) accessible.push_back(first_line(verbs / "ibdev"));
  }
  std::vector<RdmaAdapter> adapters;
  for (const fs::path& folder : entries(root_ + "/sys/class/infiniband")) {
    RdmaAdapter& adapter = adapters.emplace_back();
    adapter.name = folder.filename();
    const std::vector<std::string> path = pci_path(folder / "device");
    if (path.size() > 1) adapter.pci_address = path.back();
    adapter.accessible = std::ranges::count(accessible, adapter.name) > 0;
    for (const fs::path& port : entries(folder / "ports")) adapter.ports.push_back(read_port(port));
    std::ranges::sort(adapter.ports, {}, &RdmaPort::number);
  }
  return adapters;
}

}  // namespace peerlane
