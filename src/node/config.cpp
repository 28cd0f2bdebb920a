#include "node/config.hpp"

#include <unistd.h>

#include <array>
#include <cmath>
#include <filesystem>
#include <functional>

#include "backend/device_name.hpp"
#include "base/failure.hpp"
#include "base/fields.hpp"
#include "base/units.hpp"
#include "net/address.hpp"
#include "net/crypto.hpp"
#include "net/handshake.hpp"
#include "node/document.hpp"

namespace peerlane::node {
namespace {

using Value = Document::Value;
/// What reads each key of an object.
using Keys = std::vector<std::pair<std::string_view, std::function<void(const Value&)>>>;

constexpr std::uint64_t no_bound = ~std::uint64_t{0};

/// In the order of `keys`, so that each may rely on those before it.
void read_keys(const Value& object, const Keys& keys) {
  std::vector<std::string_view> names;
  for (const auto& [name, read] : keys) names.push_back(name);
  const auto members = object.members(names);
  for (const auto& [name, read] : keys) {
    if (const auto found = members.find(std::string(name)); found != members.end())
      read(found->second);
  }
}

/// Puts the value's place before what `check` throws.
template <class Check>
void check_at(const Value& value, Check check) {
  if (const Failure failure = attempt(check)) value.refuse(failure->what());
}

std::optional<std::uint64_t> whole_number(const Document::Json& json) {
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (!json.is_number_float()) return {};
  const double number = json.get<double>();
  if (number < 0 || number > 0x1p53 || number != std::floor(number)) return {};
  return static_cast<std::uint64_t>(number);
}

auto count_into(std::uint64_t& place, std::uint64_t min = 0, std::uint64_t max = no_bound) {
  return [&place, min, max](const Value& value) {
    const std::optional<std::uint64_t> number = whole_number(value.json);
    if (!number || number < min || number > max)
      value.refuse(fmt::format("it is {}; give a whole number from {}{}, without quotes",
                               value.shown(), min,
                               max == no_bound ? "" : fmt::format(" to {}", max)));
    place = *number;
  };
}

auto size_into(std::uint64_t& place, std::uint64_t min = 0, std::uint64_t max = no_bound) {
  return [&place, min, max](const Value& value) {
    const auto bytes = value.json.is_string() ? parse_size(value.text()) : whole_number(value.json);
    if (!bytes || bytes < min || bytes > max)
      value.refuse(fmt::format("it is {}; give a size such as \"64MiB\", of {} bytes {}",
                               value.shown(), min,
                               max == no_bound ? "or more" : fmt::format("to {}", max)));
    place = *bytes;
  };
}

template <class Span>
auto time_into(Span& place, std::chrono::milliseconds min) {
  return [&place, min](const Value& value) {
    const auto span = value.json.is_string() ? parse_time(value.text()) : std::nullopt;
    if (!span || span < min)
      value.refuse(
          fmt::format("it is {}; give a time with its unit, such as \"30s\", of {} ms or more",
                      value.shown(), min.count()));
    place = *span;
  };
}

Keys limit_keys(Config& config) {
  using namespace std::chrono_literals;
  Limits& runtime = config.runtime.limits;
  NodeLimits& own = config.limits;
  Keys keys{{"clients", count_into(own.clients, 1)},
            {"frame_bytes", size_into(own.frame_bytes, 4096, 1 << 30)},
            {"client_memory_bytes", size_into(own.client_memory_bytes)},
            {"client_pending_operations", count_into(own.client_pending_operations, 1)},
            {"client_write_bytes", size_into(own.client_write_bytes)},
            {"client_kernels", count_into(own.client_kernels)},
            {"client_handles", count_into(own.client_handles)},
            {"client_view_pieces", count_into(own.client_view_pieces)},
            {"abandoned_message_bytes", size_into(own.abandoned_message_bytes)},
            {"client_timeout", time_into(own.client_timeout, 10ms)},
            {"drain_timeout", time_into(own.drain_timeout, 0ms)},
            {"peer_timeout", time_into(config.runtime.peer_timeout, 10ms)},
            {"pending_operations", count_into(runtime.pending_operations, 1)},
            {"failed_turns", count_into(runtime.failed_turns, 1)},
            {"staging_bytes", size_into(runtime.staging_bytes, 4096)},
            {"peer_connections", count_into(runtime.peer_connections, 1, 16)}};
  // The runtime's other limits have no bounds.
  for_each_field(runtime, [&](std::string_view name, std::uint64_t& field) {
    if (std::ranges::count(keys, name, &Keys::value_type::first) > 0) return;
    name.ends_with("_bytes") ? keys.emplace_back(name, size_into(field))
                             : keys.emplace_back(name, count_into(field));
  });
  return keys;
}

/// What cannot be looked at passes: the node may run as another user than its check does.
void check_folder(const Value& value, const std::filesystem::path& path) {
  std::error_code unknown;
  if (const auto folder = status(path, unknown); status_known(folder) && !is_directory(folder))
    value.refuse(
        fmt::format("there is no folder {}; make it, or name another path", quote(path.string())));
}

void check_socket_path(const Value& value, const std::filesystem::path& path) {
  check_folder(value, path.parent_path());
  std::error_code unknown;
  if (const auto there = status(path, unknown); exists(there) && !is_socket(there))
    value.refuse("a file that is no socket is there; name another path");
}

class ConfigReader {
 public:
  explicit ConfigReader(const std::string& file)
      : folder_(std::filesystem::absolute(file).parent_path()) {}

  Config read(const Value& root) {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    config_.runtime.name = host[0] != 0 ? host.data() : "node";
    const auto by = [this](void (ConfigReader::*step)(const Value&)) {
      return std::bind_front(step, this);
    };
    read_keys(
        root,
        {{"$schema", [](const Value& value) { (void)value.text(); }},
         {"name",
          [&](const Value& value) { config_.runtime.name = checked_name(value, value.text()); }},
         {"devices", by(&ConfigReader::read_devices)},
         {"limits", [&](const Value& value) { read_keys(value, limit_keys(config_)); }},
         {"secret_file", by(&ConfigReader::read_secret)},
         {"tls", by(&ConfigReader::read_tls)},
         {"listen", by(&ConfigReader::read_listen)},
         {"peers", by(&ConfigReader::read_peers)},
         {"metrics", by(&ConfigReader::read_metrics)},
         {"cache_dir",
          [&](const Value& value) {
            config_.runtime.cache_dir = value.text().empty() ? "" : path_of(value, value.text());
          }},
         {"include_paths", by(&ConfigReader::read_include_paths)},
         {"allow_host_kernels",
          [&](const Value& value) { config_.allow_host_kernels = value.flag(); }},
         {"log_level", by(&ConfigReader::read_level)}});
    if (!root.json.contains("devices"))
      root.refuse(R"(it lacks "devices"; add "devices": ["cuda:0"])");
    if (config_.listen.empty())
      root.refuse(R"(it lacks "listen"; add "listen": ["unix:node.sock"])");
    return config_;
  }

 private:
  static std::string checked_name(const Value& value, const std::string& name) {
    if (name.empty() || name.size() > 255)
      value.refuse(fmt::format("the name has {} bytes; give 1 to 255", name.size()));
    return name;
  }

  [[nodiscard]] std::string path_of(const Value& value, const std::string& path) const {
    if (path.empty() || path.starts_with('~'))
      value.refuse(fmt::format("the path is {}; give a full one, or one from this file's folder",
                               quote(path)));
    return (folder_ / path).lexically_normal();
  }

  [[nodiscard]] net::Url url_of(const Value& value) const {
    std::string text = value.text();
    if (text.starts_with("unix:")) text.replace(5, text.size(), path_of(value, text.substr(5)));
    net::Url url;
    check_at(value, [&] { url = net::Url::parse(text); });
    if (!url.is_unix() && config_.runtime.secret.empty())
      value.refuse(
          R"(TCP needs a secret; put a long, random one in a file, and name that as "secret_file")");
    return url;
  }

  void read_devices(const Value& value) {
    if (value.json == "all") return;
    for (const Value& item : value.items(R"(["cuda:0", "cuda:1"], or "all")")) {
      const std::string& name = config_.runtime.devices.emplace_back(item.text());
      check_at(item, [&] { (void)backend::parse_device_name(name); });
      if (config_.runtime.devices.size() > 256) item.refuse("that is too many; name 256 at most");
    }
  }

  void read_secret(const Value& value) {
    const std::string file = path_of(value, value.text());
    check_at(value, [&] { config_.runtime.secret = read_secret_file(file); });
  }

  void read_tls(const Value& value) {
    if (!value.json.is_object()) {
      if (value.flag()) config_.runtime.tls.emplace();
      return;
    }
    Tls& tls = config_.runtime.tls.emplace();
    const auto file_into = [this](std::string& place) {
      return [this, &place](const Value& file) { place = path_of(file, file.text()); };
    };
    read_keys(value, {{"certificate_file", file_into(tls.certificate_file)},
                      {"key_file", file_into(tls.key_file)},
                      {"authority_file", file_into(tls.authority_file)}});
    check_at(value, [&] { net::make_tls_context(tls); });
  }

  void read_listen(const Value& value) {
    for (const Value& item : value.items(R"(["unix:node.sock", "tcp://0.0.0.0:7000"])")) {
      const net::Url url = url_of(item);
      if ((url.is_unix() || url.port != 0) && std::ranges::count(config_.listen, url.text()) > 0)
        item.refuse("it is given twice; keep one");
      if (url.is_unix()) check_socket_path(item, url.path);
      config_.listen.push_back(url.text());
    }
  }

  void read_peers(const Value& value) {
    for (const auto& [name, address] : value.members()) {
      if (checked_name(address, name) == config_.runtime.name)
        address.refuse("that is this node's own name; list only the others");
      if (config_.peers.size() == config_.runtime.limits.peers)
        address.refuse("that is one too many; raise limits.peers");
      config_.peers[name] = "";
      if (address.text().empty()) continue;
      const net::Url url = url_of(address);
      if (!url.is_unix() && url.port == 0)
        address.refuse("its port is 0; give the one that it listens on");
      config_.peers[name] = url.text();
    }
  }

  void read_metrics(const Value& value) {
    config_.metrics = fmt::format("tcp://{}", value.text());
    if (attempt([&] { (void)net::Url::parse(config_.metrics); }))
      value.refuse(
          fmt::format("it is {}; give HOST:PORT, such as \"127.0.0.1:7400\"", value.shown()));
  }

  void read_include_paths(const Value& value) {
    if (value.json == Document::Json::array()) return;
    for (const Value& item : value.items(R"(["/opt/kernels/include"])"))
      check_folder(item, config_.include_paths.emplace_back(path_of(item, item.text())));
  }

  void read_level(const Value& value) {
    const std::vector<std::string_view> levels{"info", "warning", "error", "off"};
    const auto found = std::ranges::find(levels, value.text());
    if (found == levels.end())
      value.refuse(fmt::format("it is {}; {}", value.shown(), suggest(value.text(), levels)));
    config_.log_level = found->data();
  }

  const std::filesystem::path folder_;
  Config config_;
};

}  // namespace

std::string read_secret_file(const std::string& path) {
  std::string secret = read_small_file(path);
  if (net::Credentials(secret, false).secret.empty())
    raise(Errc::invalid_argument, "{} is empty; fill it, as with `openssl rand -hex 32`",
          quote(path));
  return secret;
}

Config read_config(const std::string& path) {
  const Document document(path);
  return ConfigReader(path).read(document.root());
}

}  // namespace peerlane::node
