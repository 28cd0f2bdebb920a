#include <nlohmann/json.hpp>

#include "node/reports.hpp"

namespace peerlane::node {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t max_listed = 1000;

/// Those that hold the most.
template <class Item>
std::vector<Item> largest(std::vector<Item> items) {
  std::ranges::stable_sort(items, std::greater(), &Item::bytes);
  items.resize(std::min(items.size(), max_listed));
  return items;
}

void add_kept(Json& status, std::vector<runtime::KeptInfo> all) {
  status["kept_buffers"] = all.size();
  Json& list = status["kept"] = Json::array();
  for (const runtime::KeptInfo& each : largest(std::move(all))) {
    list.push_back({{"name", each.name},
                    {"device", each.device},
                    {"bytes", each.bytes},
                    {"client", each.client},
                    {"client_name", each.client_name},
                    {"age_s", seconds(each.age)}});
  }
}

void add_messages(Json& status, std::vector<transfer::WaitingMessages> all, Spaces& spaces) {
  std::uint64_t count = 0;
  for (const transfer::WaitingMessages& each : all) count += each.count;
  status["waiting_messages"] = count;
  Json& list = status["messages"] = Json::array();
  for (const transfer::WaitingMessages& each : largest(std::move(all))) {
    list.push_back({{"id", each.id},
                    {"peer", each.peer},
                    {"space", spaces.name_of(each.space)},
                    {"client", Spaces::is_named(each.space) ? 0 : each.space},
                    {"count", each.count},
                    {"bytes", each.bytes},
                    {"age_s", seconds(each.age)}});
  }
}

}  // namespace

std::string status_json(NodeState& node, const Snapshot& snapshot) {
  const std::vector<Pending> pending = node.hosting->some_pending(max_listed);
  Json status = {{"name", node.config.runtime.name},
                 {"state", snapshot.stopping ? snapshot.stopping->what() : "serving"},
                 {"uptime_s", seconds(snapshot.uptime)},
                 {"listen", snapshot.addresses},
                 {"devices", Json::array()},
                 {"clients", Json::array()},
                 {"peers", Json::array()},
                 {"pending_operations",
                  pending.size() < max_listed ? pending.size() : node.runtime.stats().pending},
                 {"pending", Json::array()}};
  for (const Device& device : node.devices) {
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
                                 {"space", client.space},
                                 {"pid", client.pid},
                                 {"origin", client.origin},
                                 {"age_s", seconds(client.age)},
                                 {"memory_bytes", client.memory_bytes},
                                 {"handles", client.handles},
                                 {"kernels", client.kernels},
                                 {"pending_operations", client.operations}});
  }
  for (const PeerInfo& peer : node.hosting->peers()) {
    status["peers"].push_back({{"name", peer.name},
                               {"address", peer.address},
                               {"connected", peer.route.has_value()},
                               {"state", to_string(peer.state)},
                               {"route", peer.route ? to_string(*peer.route) : ""},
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
                                 {"client", each.client},
                                 {"bytes", each.bytes},
                                 {"age_s", seconds(each.age)},
                                 {"waits_for", each.waits_for}});
  }
  add_kept(status, node.hosting->kept_buffers());
  add_messages(status, node.hosting->waiting_messages(), node.spaces);
  status["refused_logins"] = node.hosting->refused_logins();
  return status.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace peerlane::node
