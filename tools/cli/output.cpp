#include "tools/cli/output.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backend/open.hpp"
#include "tools/cli/topology_output.hpp"

namespace peerlane::cli {

Json to_json(const DeviceInfo& device) {
  Json described = {{"name", device.name},
                    {"model", device.model},
                    {"uuid", device.uuid},
                    {"architecture", device.architecture},
                    {"memory_bytes", device.memory_bytes},
                    {"multiprocessors", device.multiprocessors}};
  add_place(described, backend::pci_address(device.uuid));
  return described;
}

void print_json(const Json& document) {
  fmt::print("{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_selection(const Selection& selection) {
  fmt::print("Using {} ({}).\n", fmt::join(selection.names, ","), selection.reason);
}

}  // namespace peerlane::cli
