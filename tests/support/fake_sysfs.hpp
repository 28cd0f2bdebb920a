// A made-up machine, in the files that `Topology` reads.
#pragma once

#include <filesystem>
#include <string>

#include "base/files.hpp"

namespace test {

class FakeSysfs {
 public:
  [[nodiscard]] std::string root() const { return scratch_.path("root"); }

  /// `file` is relative to the root.
  void write(const std::string& file, const std::string& line) const {
    const std::filesystem::path path = root() + "/" + file;
    std::filesystem::create_directories(path.parent_path());
    peerlane::write_file(path, line + "\n");
  }

  /// `path` leads from a host bridge to the device: `pci0000:00/0000:00:01.0/0000:01:00.0`.
  void add_pci_device(const std::string& path, int numa_node) const {
    write("sys/devices/" + path + "/numa_node", std::to_string(numa_node));
    link("sys/bus/pci/devices/" + path.substr(path.rfind('/') + 1), "sys/devices/" + path);
  }

  /// Add the nodes in order, from 0.
  void add_numa_node(int node, const std::string& cpus) const {
    write("sys/devices/system/node/node" + std::to_string(node) + "/cpulist", cpus);
    write("sys/devices/system/node/online", "0-" + std::to_string(node));
  }

  /// With one InfiniBand port of 200 Gb/s. No `pci_address` makes an adapter in software.
  void add_adapter(const std::string& name, const std::string& pci_address,
                   const std::string& state = "4: ACTIVE", bool accessible = true) const {
    const std::string folder = "sys/class/infiniband/" + name;
    write(folder + "/ports/1/state", state);
    write(folder + "/ports/1/link_layer", "InfiniBand");
    write(folder + "/ports/1/rate", "200 Gb/sec (4X HDR)");
    if (!pci_address.empty()) link(folder + "/device", "sys/bus/pci/devices/" + pci_address);
    write("sys/class/infiniband_verbs/uverbs-" + name + "/ibdev", name);
    if (accessible) write("dev/infiniband/uverbs-" + name, "");
  }

 private:
  void link(const std::string& from, const std::string& to) const {
    const std::filesystem::path path = root() + "/" + from;
    std::filesystem::create_directories(path.parent_path());
    std::filesystem::create_directory_symlink(root() + "/" + to, path);
  }

  peerlane::ScratchDirectory scratch_;
};

}  // namespace test
