// Where a machine's PCI devices, processors and RDMA adapters are, as sysfs shows it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace peerlane {

/// What lies between two PCI devices, nearest first, in the words of `nvidia-smi topo -m`.
enum class PciDistance : std::uint8_t {
  pix,      ///< At most one PCIe switch.
  pxb,      ///< Several switches, and no host bridge.
  phb,      ///< One host bridge.
  node,     ///< Two host bridges, which are not known to be on different NUMA nodes.
  sys,      ///< The link between NUMA nodes.
  unknown,  ///< sysfs lacks one of the two.
};

/// `PIX`, `PXB`, `PHB`, `NODE`, `SYS` or `unknown`.
std::string_view to_string(PciDistance distance) noexcept;

struct RdmaPort {
  unsigned number = 0;
  std::string state;       ///< `ACTIVE`, `DOWN`, `INIT` and so on.
  std::string link_layer;  ///< `InfiniBand`, or `Ethernet` for RoCE and iWARP.
  double gigabits_per_second = 0;

  [[nodiscard]] bool active() const noexcept { return state == "ACTIVE"; }
};

struct RdmaAdapter {
  std::string name;         ///< Such as `mlx5_0`.
  std::string pci_address;  ///< Empty for an adapter in software.
  /// This process may open it. A container may show adapters in /sys that it lacks in /dev.
  bool accessible = false;
  std::vector<RdmaPort> ports;  ///< By number.
};

/// Each call reads the files anew. What is missing or unreadable is unknown, and no error.
/// A PCI address is `0000:3b:00.0`, in either case, with a domain of four digits or eight.
class Topology {
 public:
  /// Of this machine, or of the folder that `PEERLANE_TOPOLOGY_ROOT` names.
  Topology();
  /// `root` holds `sys` and `dev`.
  explicit Topology(std::string root);

  [[nodiscard]] std::optional<unsigned> numa_node(std::string_view pci_address) const;
  /// The nodes that are online, in order.
  [[nodiscard]] std::vector<unsigned> numa_nodes() const;
  /// How many of those have processors. The memory of a GPU or a CXL device may be a node too.
  [[nodiscard]] unsigned nodes_with_cpus() const;
  /// A node's processors, in order, whether or not this process may use them.
  [[nodiscard]] std::vector<unsigned> cpus(unsigned numa_node) const;
  [[nodiscard]] PciDistance distance(std::string_view one, std::string_view other) const;
  /// By name.
  [[nodiscard]] std::vector<RdmaAdapter> rdma_adapters() const;

 private:
  [[nodiscard]] std::string pci_folder(std::string_view pci_address) const;

  std::string root_;
};

}  // namespace peerlane
