#include <nlohmann/json.hpp>

#include "base/environment.hpp"
#include "base/failure.hpp"
#include "client/remote_service.hpp"
#include "node/config.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"

namespace peerlane::cli {
namespace {

/// Clients and peers choose their own names.
std::string text_at(const Json& object, const char* key) {
  return printable(object.at(key).get<std::string>());
}
std::uint64_t number_at(const Json& object, const char* key) {
  return object.at(key).get<std::uint64_t>();
}

std::string size_at(const Json& object, const char* key) {
  double size = object.at(key).get<double>();
  const char* unit = "B";
  for (const char* larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (size < 1000) break;
    size /= 1024;
    unit = larger;
  }
  return fmt::format("{:.3g} {}", size, unit);
}

std::string time_at(const Json& object, const char* key) {
  const double span = object.at(key).get<double>();
  return span < 120    ? fmt::format("{:.1f} s", span)
         : span < 7200 ? fmt::format("{:.0f} min", span / 60)
                       : fmt::format("{:.1f} h", span / 3600);
}

void print_status(const Json& status) {
  fmt::print("Node '{}', up for {}: {}\n\nDevices\n", text_at(status, "name"),
             time_at(status, "uptime_s"), text_at(status, "state"));
  for (int index = 0; const Json& device : status.at("devices"))
    fmt::print("  {} {} ({}): {} in use, {} reserved, of {}\n", index++, text_at(device, "name"),
               text_at(device, "model"), size_at(device, "bytes_in_use"),
               size_at(device, "reserved_bytes"), size_at(device, "memory_bytes"));

  fmt::print("\nClients: {}, with this one\n", status.at("clients").size());
  for (const Json& client : status.at("clients"))
    fmt::print("  {} '{}' from {}, for {}: {}, {} handles, {} kernels, {} pending\n",
               number_at(client, "number"), text_at(client, "name"), text_at(client, "origin"),
               time_at(client, "age_s"), size_at(client, "memory_bytes"),
               number_at(client, "handles"), number_at(client, "kernels"),
               number_at(client, "pending_operations"));

  fmt::print("\nPeers: {}\n", status.at("peers").size());
  for (const Json& peer : status.at("peers")) {
    const std::string address = text_at(peer, "address");
    const std::string trouble = text_at(peer, "trouble");
    fmt::print("  '{}'{}{}: {}connected{}{}\n", text_at(peer, "name"),
               address.empty() ? "" : " at ", address,
               peer.at("connected").get<bool>() ? "" : "not ", trouble.empty() ? "" : ": ",
               trouble);
  }

  const std::uint64_t count = number_at(status, "pending_operations");
  fmt::print("\nPending operations: {}\n", count);
  for (const Json& each : status.at("pending"))
    fmt::print("  {} on device {} has waited {} for {}\n", text_at(each, "operation"),
               number_at(each, "device"), time_at(each, "age_s"), text_at(each, "waits_for"));
  if (count > status.at("pending").size())
    fmt::print("  and {} more\n", count - status.at("pending").size());
}

}  // namespace

int run_status(const CommonOptions& common, const StatusOptions& options) {
  ConnectOptions wanted{.secret = options.secret_file.empty()
                                      ? environment("PEERLANE_SECRET")
                                      : node::read_secret_file(options.secret_file)};
  if (options.url.starts_with("tcp:") && wanted.secret.empty())
    raise(Errc::invalid_argument,
          "TCP needs the node's secret; give --secret-file, or set PEERLANE_SECRET");
  const auto& [certificate, key, authority] = options.tls;
  if (options.uses_tls || !certificate.empty() || !key.empty() || !authority.empty())
    wanted.tls = options.tls;
  const Json status = Json::parse(client::fetch_status(options.url, wanted));
  common.json ? fmt::print("{}\n", status.dump(2, ' ', true)) : print_status(status);
  return 0;
}

}  // namespace peerlane::cli
