#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/topology_output.hpp"

namespace peerlane::cli {

int run_devices(const CommonOptions& common) {
  const Selection selection = select_devices(common.devices);
  const Runtime runtime({.devices = selection.names});
  Json document = {{"devices", Json::array()},
                   {"selected", selection.names},
                   {"selection", selection.reason},
                   {"routes", Json::array()}};

  if (!common.json)
    fmt::print("{:<8} {:<28} {:<8} {:>10}  {:<13} {:<4} {}\n", "name", "model", "target", "memory",
               "pci", "numa", "uuid");
  for (const DeviceInfo& device : devices()) {
    document["devices"].push_back(to_json(device));
    if (common.json) continue;
    fmt::print("{:<8} {:<28} {:<8} {:>6.1f} GiB  {} {}\n", device.name, device.model,
               device.architecture, static_cast<double>(device.memory_bytes) / (1 << 30),
               place_columns(document["devices"].back()), device.uuid.empty() ? "-" : device.uuid);
  }

  document.update(describe_topology(document["devices"]));
  if (!common.json) {
    print_topology(document);
    fmt::print("\n");
    print_selection(selection);
    fmt::print("{:<18} {:<18} {:<7} {}\n", "from", "to", "route", "reason");
  }
  const std::size_t count = runtime.device_count();
  const auto label = [&](std::size_t i) {
    return fmt::format("{} {}", i, runtime.device(i).info().name);
  };
  for (std::size_t from = 0; from < count; ++from) {
    for (std::size_t to = 0; to < count; ++to) {
      if (from == to && count > 1) continue;
      const auto [route, reason] = runtime.route(runtime.device(from), runtime.device(to));
      document["routes"].push_back(
          {{"from", from}, {"to", to}, {"route", to_string(route)}, {"reason", reason}});
      if (!common.json)
        fmt::print("{:<18} {:<18} {:<7} {}\n", label(from), label(to), to_string(route), reason);
    }
  }
  if (common.json) print_json(document);
  return 0;
}

}  // namespace peerlane::cli
