#include <future>
#include <nlohmann/json.hpp>

#include "base/failure.hpp"
#include "client/remote_service.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/unpaired_halves.hpp"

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

/// `before 'text'`, or nothing if the text is empty.
std::string quoted_at(const Json& object, const char* key, const char* before) {
  const std::string text = printable(object.value(key, ""));
  return text.empty() ? "" : fmt::format("{}'{}'", before, text);
}

void print_rest(std::uint64_t total, std::uint64_t listed) {
  if (total > listed) fmt::print("  and {} more\n", total - listed);
}

void print_clients(const Json& status) {
  fmt::print("\nClients: {}, with this one; {} logins were refused\n", status.at("clients").size(),
             number_at(status, "refused_logins"));
  for (const Json& client : status.at("clients")) {
    const std::uint64_t pid = number_at(client, "pid");
    fmt::print("  {}{}{} from {}{}, for {}: {}, {} handles, {} kernels, {} pending\n",
               number_at(client, "number"), quoted_at(client, "name", " "),
               quoted_at(client, "space", " in space "), text_at(client, "origin"),
               pid != 0 ? fmt::format(", pid {}", pid) : "", time_at(client, "age_s"),
               size_at(client, "memory_bytes"), number_at(client, "handles"),
               number_at(client, "kernels"), number_at(client, "pending_operations"));
  }
}

void print_peers(const Json& status) {
  fmt::print("\nPeers: {}\n", status.at("peers").size());
  for (const Json& peer : status.at("peers")) {
    const auto part = [&](const char* before, const char* key) {
      const std::string text = text_at(peer, key);
      return text.empty() ? "" : before + text;
    };
    fmt::print("  '{}'{}: {}{}, incarnation {}{}\n", text_at(peer, "name"), part(" at ", "address"),
               text_at(peer, "state"), part(" by ", "route"), number_at(peer, "incarnation"),
               part(": ", "trouble"));
  }
}

void print_kept(const Json& status) {
  fmt::print("\nKept buffers: {}\n", number_at(status, "kept_buffers"));
  for (const Json& each : status.at("kept"))
    fmt::print("  '{}': {} on device {}, kept by client {}{} for {}\n", text_at(each, "name"),
               size_at(each, "bytes"), number_at(each, "device"), number_at(each, "client"),
               quoted_at(each, "client_name", " "), time_at(each, "age_s"));
  print_rest(number_at(status, "kept_buffers"), status.at("kept").size());
}

void print_messages(const Json& status) {
  fmt::print("\nWaiting messages: {}\n", number_at(status, "waiting_messages"));
  std::uint64_t listed = 0;
  for (const Json& each : status.at("messages")) {
    const std::uint64_t client = each.value("client", std::uint64_t{0});
    fmt::print("  {} of id {}{}{}{}: {}, for {}\n", number_at(each, "count"), number_at(each, "id"),
               quoted_at(each, "peer", " from "), quoted_at(each, "space", " in space "),
               client != 0 ? fmt::format(" of client {}", client) : "", size_at(each, "bytes"),
               time_at(each, "age_s"));
    listed += number_at(each, "count");
  }
  print_rest(number_at(status, "waiting_messages"), listed);
}

void print_pending(const Json& status) {
  fmt::print("\nPending operations: {}\n", number_at(status, "pending_operations"));
  for (const Json& each : status.at("pending")) {
    const std::uint64_t client = number_at(each, "client");
    fmt::print("  {}{}: {} on device {} has waited {} for {}\n",
               client != 0 ? fmt::format("client {}, ", client) : "", size_at(each, "bytes"),
               text_at(each, "operation"), number_at(each, "device"), time_at(each, "age_s"),
               text_at(each, "waits_for"));
  }
  print_rest(number_at(status, "pending_operations"), status.at("pending").size());
}

void print_runtime(const Json& status) {
  fmt::print("Runtime '{}', {}, up for {}; {} logins were refused\n\nDevices\n",
             text_at(status, "name"), text_at(status, "process"), time_at(status, "uptime_s"),
             number_at(status, "refused_logins"));
  for (int index = 0; const Json& device : status.at("devices"))
    fmt::print("  {} {} ({})\n", index++, text_at(device, "name"), text_at(device, "model"));
  print_peers(status);
  print_messages(status);
  print_pending(status);
}

void print_node(const Json& status) {
  fmt::print("Node '{}', up for {}: {}\n\nDevices\n", text_at(status, "name"),
             time_at(status, "uptime_s"), text_at(status, "state"));
  for (int index = 0; const Json& device : status.at("devices"))
    fmt::print("  {} {} ({}): {} in use, {} reserved, of {}\n", index++, text_at(device, "name"),
               text_at(device, "model"), size_at(device, "bytes_in_use"),
               size_at(device, "reserved_bytes"), size_at(device, "memory_bytes"));
  print_clients(status);
  print_peers(status);
  print_kept(status);
  print_messages(status);
  print_pending(status);
}

/// Of several: a line for each, and then the halves that are alone.
void print_comparison(const Json& comparison) {
  for (const Json& each : comparison.at("runtimes")) {
    if (each.contains("error")) {
      fmt::print("No answer: {}\n", text_at(each, "error"));
      continue;
    }
    fmt::print("'{}' at {}, {}: {} pending\n", text_at(each, "name"), text_at(each, "url"),
               text_at(each, "process"), number_at(each, "pending_operations"));
    if (const std::size_t listed = each.at("pending").size();
        listed < number_at(each, "pending_operations"))
      fmt::print("  only {} of them are compared\n", listed);
  }
  fmt::print("\nHalves without a partner:{}\n", comparison.at("unpaired").empty() ? " none" : "");
  for (const Json& each : comparison.at("unpaired")) {
    const std::uint64_t count = number_at(each, "count");
    fmt::print("  '{}': {}{}, for {}\n    {}\n", text_at(each, "runtime"),
               text_at(each, "operation"), count > 1 ? fmt::format(", {} times", count) : "",
               time_at(each, "age_s"), text_at(each, "finding"));
  }
}

Json fetch(const std::string& url, const LoginOptions& login) {
  return Json::parse(
      client::fetch_status(url, {.secret = login.secret_for(url), .tls = login.wanted_tls()}));
}

/// All at once, so that the answers are of one moment, and those that are paused wait together.
Json fetch_all(const StatusOptions& options) {
  std::vector<std::future<Json>> answers;
  answers.reserve(options.urls.size());
  for (const std::string& url : options.urls)
    answers.push_back(std::async(std::launch::async, fetch, url, options.login));
  Json all = Json::array();
  for (std::size_t i = 0; i < answers.size(); ++i) {
    Json& status = all.emplace_back(Json{{"url", options.urls[i]}});
    const Failure failure = attempt([&] { status.update(answers[i].get()); });
    if (failure && failure->code() == Errc::invalid_argument) raise(failure);
    if (failure) status["error"] = failure->what();
  }
  return all;
}

void print_escaped(const Json& document) {
  fmt::print("{}\n", document.dump(2, ' ', true, Json::error_handler_t::replace));
}

}  // namespace

int run_status(const CommonOptions& common, const StatusOptions& options) {
  if (options.urls.size() == 1) {
    const Json status = fetch(options.urls.front(), options.login);
    common.json                      ? print_escaped(status)
    : status.at("kind") == "runtime" ? print_runtime(status)
                                     : print_node(status);
    return 0;
  }
  const Json all = fetch_all(options);
  const Json comparison{{"runtimes", all}, {"unpaired", find_unpaired(all)}};
  common.json ? print_escaped(comparison) : print_comparison(comparison);
  return std::ranges::any_of(all, [](const Json& each) { return each.contains("error"); }) ? 1 : 0;
}

}  // namespace peerlane::cli
