#include "base/topology.hpp"

#include <doctest/doctest.h>

#include "tests/support/fake_sysfs.hpp"

namespace {

using peerlane::Topology;
using test::FakeSysfs;
using Numbers = std::vector<unsigned>;

TEST_CASE("topology: the distance between PCI devices is what nvidia-smi calls it") {
  const FakeSysfs sysfs;
  const std::string upstream = "pci0000:00/0000:00:01.0/0000:01:00.0/";
  sysfs.add_pci_device(upstream + "0000:02:00.0/0000:0a:00.0", 0);
  sysfs.add_pci_device(upstream + "0000:02:00.0/0000:0a:00.1", 0);
  sysfs.add_pci_device(upstream + "0000:02:01.0/0000:0b:00.0", 0);
  sysfs.add_pci_device(upstream + "0000:02:02.0/0000:05:00.0/0000:06:00.0/0000:0c:00.0", 0);
  sysfs.add_pci_device("pci0000:00/0000:00:02.0/0000:0d:00.0", 0);
  sysfs.add_pci_device("pci0000:40/0000:40:01.0/0000:41:00.0", 0);
  sysfs.add_pci_device("pci0000:80/0000:80:01.0/0000:81:00.0", 1);
  sysfs.add_pci_device("pci0000:00/0000:00:07.0", 1);
  sysfs.add_pci_device("LNXSYSTM:00/VMBUS:01/pci0001:00/0001:00:00.0", -1);

  const Topology topology(sysfs.root());
  for (const auto& [other, expected] : {std::pair{"0000:0a:00.0", "PIX"},
                                        {"0000:0a:00.1", "PIX"},
                                        {"00000000:0B:00.0", "PIX"},
                                        {"0000:0c:00.0", "PXB"},
                                        {"0000:0d:00.0", "PHB"},
                                        {"0000:41:00.0", "NODE"},
                                        {"0001:00:00.0", "NODE"},
                                        {"0000:81:00.0", "SYS"},
                                        {"0000:00:07.0", "SYS"},
                                        {"0000:ff:00.0", "unknown"},
                                        {"../..", "unknown"},
                                        {"", "unknown"}}) {
    const std::string address = other;
    CAPTURE(address);
    CHECK(std::string(to_string(topology.distance("0000:0A:00.0", other))) == expected);
    CHECK(std::string(to_string(topology.distance(other, "0000:0A:00.0"))) == expected);
  }
  CHECK(topology.numa_node("0000:81:00.0") == 1U);
  CHECK_FALSE(topology.numa_node("0001:00:00.0"));
  CHECK_FALSE(topology.numa_node("0000:ff:00.0"));
}

TEST_CASE("topology: a node's processors come from its list, and a damaged list gives none") {
  const FakeSysfs sysfs;
  int node = 0;
  for (const char* cpus : {"0-2,8,10-11", "", "0-4294967295", "1,x"}) {
    sysfs.add_numa_node(node++, cpus);
  }
  const Topology topology(sysfs.root());
  CHECK(topology.numa_nodes() == Numbers{0, 1, 2, 3});
  CHECK(topology.nodes_with_cpus() == 1);
  CHECK(topology.cpus(0) == Numbers{0, 1, 2, 8, 10, 11});
  for (const unsigned other : {1U, 2U, 3U, 4U}) CHECK(topology.cpus(other).empty());
}

TEST_CASE("topology: RDMA adapters have their address and ports, and say if they can be opened") {
  const FakeSysfs sysfs;
  const Topology topology(sysfs.root());
  CHECK(topology.rdma_adapters().empty());

  sysfs.add_pci_device("pci0000:00/0000:00:01.0/0000:01:00.0", 0);
  sysfs.add_adapter("rxe0", "", "1: DOWN", false);
  sysfs.write("sys/class/infiniband/rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)");
  sysfs.add_adapter("mlx5_0", "0000:01:00.0");
  const auto adapters = topology.rdma_adapters();
  REQUIRE(adapters.size() == 2);
  CHECK(adapters[0].name == "mlx5_0");
  CHECK(adapters[0].pci_address == "0000:01:00.0");
  CHECK(adapters[0].accessible);
  CHECK(adapters[0].ports.at(0).number == 1);
  CHECK(adapters[0].ports.at(0).active());
  CHECK(adapters[0].ports.at(0).link_layer == "InfiniBand");
  CHECK(adapters[0].ports.at(0).gigabits_per_second == 200);
  CHECK(adapters[1].pci_address.empty());
  CHECK_FALSE(adapters[1].accessible);
  CHECK(adapters[1].ports.at(0).state == "DOWN");
  CHECK(adapters[1].ports.at(0).gigabits_per_second == 2.5);
}

}  // namespace
