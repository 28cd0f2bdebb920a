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
  Json status = Json::parse(node.hosting->status());
  status.update({{"kind", "node"},
                 {"state", snapshot.stopping ? snapshot.stopping->what() : "serving"},
                 {"listen", snapshot.addresses},
                 {"clients", Json::array()}});
  for (const Device& device : node.devices) {
    const PoolUsage usage = device.memory_usage().device;
    status["devices"][device.index()].update(
        {{"bytes_in_use", usage.bytes_in_use}, {"reserved_bytes", usage.reserved_bytes}});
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
  add_kept(status, node.hosting->kept_buffers());
  add_messages(status, node.hosting->waiting_messages(), node.spaces);
  return status.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace peerlane::node
