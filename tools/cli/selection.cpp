#include "tools/cli/selection.hpp"

#include <peerlane/peerlane.hpp>

#include "base/failure.hpp"

namespace peerlane::cli {

Selection select_devices(const std::vector<std::string>& named) {
  if (!named.empty()) return {named, "as named"};
  std::vector<std::string> gpus;
  for (const DeviceInfo& device : devices()) {
    if (device.name != "host") gpus.push_back(device.name);
  }
  if (gpus.size() > 1) return {gpus, "all GPUs"};
  if (gpus.size() == 1) return {{gpus[0], gpus[0]}, "the one GPU, twice"};
  const Failure why = attempt([] { Runtime({.devices = {"cuda:0"}}).close(); });
  return {{"host", "host"},
          fmt::format("two host devices, as there is no GPU: {}",
                      why ? why->what() : "none is listed")};
}

}  // namespace peerlane::cli
