#include "runtime/status_report.hpp"

#include <fmt/format.h>

#include <boost/nowide/utf/convert.hpp>

#include "runtime/captured_graphs.hpp"
#include "runtime/pending.hpp"

namespace peerlane::runtime {
namespace {

constexpr std::size_t max_listed = 1000;

/// Peers choose their own names, which need not be UTF-8.
std::string json(std::string_view text) {
  std::string result = "\"";
  for (const char16_t unit :
       boost::nowide::utf::convert_string<char16_t>(text.data(), text.data() + text.size())) {
    const bool is_plain = unit >= ' ' && unit <= '~' && unit != '"' && unit != '\\';
    is_plain ? result += static_cast<char>(unit)
             : result += fmt::format("\\u{:04x}", static_cast<unsigned>(unit));
  }
  return result += '"';
}

std::string json(const DeviceInfo& device) {
  return fmt::format(R"({{"name":{},"model":{},"memory_bytes":{}}})", json(device.name),
                     json(device.model), device.memory_bytes);
}

std::string json(const PeerInfo& peer) {
  return fmt::format(R"({{"name":{},"address":{},"connected":{},"state":"{}","route":"{}",)"
                     R"("incarnation":{},"trouble":{}}})",
                     json(peer.name), json(peer.address), peer.route.has_value(),
                     to_string(peer.state), peer.route ? to_string(*peer.route) : "",
                     peer.incarnation, json(peer.reason));
}

std::string json(const PendingDetails& each) {
  return fmt::format(R"({{"operation":{},"device":{},"side":"{}","id":{},"peer":{},"client":{},)"
                     R"("bytes":{},"age_s":{},"waits_for":{},"message":{},"unpaired":{}}})",
                     json(each.operation), each.device,
                     each.side == Side::none ? "none" : transfer::name_of(each.side), each.id,
                     json(each.peer), each.client, each.bytes, seconds(each.age),
                     json(each.waits_for), each.is_message, each.is_unpaired);
}

std::string json(const transfer::WaitingMessages& each) {
  return fmt::format(R"({{"id":{},"peer":{},"count":{},"bytes":{},"age_s":{}}})", each.id,
                     json(each.peer), each.count, each.bytes, seconds(each.age));
}

template <class Item>
std::string json(const std::vector<Item>& items) {
  std::string list;
  for (const Item& item : items) list.append(list.empty() ? "" : ",").append(json(item));
  return '[' + list + ']';
}

}  // namespace

std::string status_report(Hosting& hosting, scheduler::Scheduler& scheduler, CapturedGraphs& graphs,
                          std::string_view name, Time opened) {
  std::vector<DeviceInfo> devices;
  for (std::size_t i = 0; i < hosting.device_count(); ++i) devices.push_back(hosting.info(i));
  std::vector<Pending> replays;
  graphs.list_parked(replays);
  std::uint64_t all_pending = replays.size();
  replays.resize(std::min(replays.size(), max_listed));
  std::vector<PendingDetails> pending;
  {
    const scheduler::Scheduler::Section section(scheduler);
    pending = list_pending(section.journals(), max_listed - replays.size());
    all_pending += section.pending();
  }
  for (Pending& each : replays) pending.push_back({std::move(each), false, true});
  std::vector<transfer::WaitingMessages> messages = hosting.waiting_messages();
  std::uint64_t all_messages = 0;
  for (const transfer::WaitingMessages& each : messages) all_messages += each.count;
  std::ranges::stable_sort(messages, std::greater(), &transfer::WaitingMessages::bytes);
  messages.resize(std::min(messages.size(), max_listed));

  return fmt::format(
      R"({{"name":{},"kind":"runtime","process":{},"uptime_s":{},"devices":{},"peers":{},)"
      R"("pending_operations":{},"pending":{},"waiting_messages":{},"messages":{},)"
      R"("refused_logins":{}}})",
      json(name), json(this_process()), seconds(Clock::now() - opened), json(devices),
      json(hosting.peers()), all_pending, json(pending), all_messages, json(messages),
      hosting.refused_logins());
}

}  // namespace peerlane::runtime
