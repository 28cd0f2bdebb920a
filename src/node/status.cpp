#include <nlohmann/json.hpp>

#include "node/reports.hpp"

namespace peerlane::node {

std::string status_json(Commons& commons, const Snapshot& snapshot) {
  using Json = nlohmann::ordered_json;
  constexpr std::size_t most_listed = 1000;
  const std::vector<Pending> pending = commons.hosting->some_pending(most_listed);
  Json status = {{"name", commons.config.runtime.name},
                 {"state", snapshot.stopping ? snapshot.stopping->what() : "serving"},
                 {"uptime_s", seconds(snapshot.uptime)},
                 {"listen", snapshot.addresses},
                 {"devices", Json::array()},
                 {"clients", Json::array()},
                 {"peers", Json::array()},
                 {"pending_operations",
                  pending.size() < most_listed ? pending.size() : commons.runtime.stats().pending},
                 {"pending", Json::array()}};
  for (const Device& device : commons.devices) {
    const DeviceInfo info = device.info();
    const PoolUsage usage = device.memory_usage().device;
    status["devices"].push_back({{"name", info.name},
                                 {"model", info.model},
                                 {"memory_bytes", info.memory_bytes},
                                 {"bytes_in_use", usage.bytes_in_use},
                                 {"reserved_bytes", usage.reserved_bytes}});
  }
  for (const ClientState& client : snapshot.clients) {
    status["clients"].push_back({{"number", client.number},
                                 {"name", client.name},
                                 {"origin", client.origin},
                                 {"age_s", seconds(client.age)},
                                 {"memory_bytes", client.memory_bytes},
                                 {"handles", client.handles},
                                 {"kernels", client.kernels},
                                 {"pending_operations", client.operations}});
  }
  for (const PeerInfo& peer : commons.hosting->peers()) {
    status["peers"].push_back({{"name", peer.name},
                               {"address", peer.address},
                               {"connected", peer.route.has_value()},
                               {"state", to_string(peer.state)},
                               {"incarnation", peer.incarnation},
                               {"trouble", peer.reason}});
  }
  for (const Pending& each : pending) {
    status["pending"].push_back({{"operation", each.operation},
                                 {"device", each.device},
                                 {"side", each.side == Side::none   ? "none"
                                          : each.side == Side::send ? "send"
                                                                    : "receive"},
                                 {"id", each.id},
                                 {"peer", each.peer},
                                 {"age_s", seconds(each.age)},
                                 {"waits_for", each.waits_for}});
  }
  return status.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace peerlane::node
