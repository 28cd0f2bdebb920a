#include <unistd.h>

#include <filesystem>

#include "base/environment.hpp"
#include "base/files.hpp"
#include "net/fabric.hpp"

namespace peerlane::net {

// A container may show the machine's devices in /sys, and have none of them in /dev.
bool Fabric::has_rdma_device() {
  namespace fs = std::filesystem;
  if (const std::string told = environment("PEERLANE_RDMA"); !told.empty()) return told != "0";
  bool found = false;
  attempt([&] {
    for (const auto& verbs : fs::directory_iterator("/dev/infiniband")) {
      const std::string name = verbs.path().filename();
      if (!name.starts_with("uverbs") || access(verbs.path().c_str(), R_OK | W_OK) != 0) continue;
      const std::string device = read_file("/sys/class/infiniband_verbs/" + name + "/ibdev");
      const fs::path folder =
          fs::path("/sys/class/infiniband") / device.substr(0, device.find('\n'));
      for (const auto& port : fs::directory_iterator(folder / "ports"))
        found |= read_file(port.path() / "state").starts_with("4:");
    }
  });
  return found;
}

}  // namespace peerlane::net
