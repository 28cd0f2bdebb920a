#include "node/reports.hpp"

namespace peerlane::node {
namespace {

/// A name may be any bytes, and a label's value must be UTF-8. So it shows all but ASCII in hex.
std::string label(const char* name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char letter : value) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < ' ' || byte > '~' || letter == '\\') {
      text += fmt::format("\\\\x{:02x}", byte);
    } else {
      text.append(letter == '"' ? "\\" : "") += letter;
    }
  }
  return text += '"';
}

class Page {
 public:
  Page& family(const char* name, const char* type, const char* help) {
    name_ = name;
    text += fmt::format("# HELP peerlane_{0} {1}\n# TYPE peerlane_{0} {2}\n", name, help, type);
    return *this;
  }

  template <class Number>
  void add(Number value, const std::string& labels = {}, const char* suffix = "") {
    text += fmt::format("peerlane_{}{}{} {}\n", name_, suffix,
                        labels.empty() ? "" : fmt::format("{{{}}}", labels), value);
  }

  std::string text;

 private:
  const char* name_ = "";
};

void add_transfers(Page& page, const RequestMetrics::Counts& counts) {
  const auto route = [](std::size_t index) {
    return label("route", to_string(static_cast<Route>(index)));
  };
  page.family("transfer_bytes_total", "counter", "Bytes of transfers that succeeded.");
  for (std::size_t i = 0; i < counts.routes.size(); ++i) page.add(counts.routes[i].bytes, route(i));

  page.family("transfer_duration_seconds", "histogram",
              "From a transfer's pairing until it succeeded.");
  for (std::size_t i = 0; i < counts.routes.size(); ++i) {
    std::uint64_t count = 0;
    for (std::size_t bucket = 0; bucket <= RequestMetrics::bounds.size(); ++bucket) {
      const std::string bound = bucket < RequestMetrics::bounds.size()
                                    ? fmt::format("{}", RequestMetrics::bounds[bucket])
                                    : "+Inf";
      page.add(count += counts.routes[i].buckets[bucket],
               fmt::format("{},le=\"{}\"", route(i), bound), "_bucket");
    }
    page.add(counts.routes[i].seconds, route(i), "_sum");
    page.add(count, route(i), "_count");
  }

  page.family("failures_total", "counter",
              "Requests that failed, and requests and logins that were refused.");
  for (std::size_t code = 1; code < counts.failures.size(); ++code)
    page.add(counts.failures[code], label("code", to_string(static_cast<Errc>(code))));
}

void add_memory(Page& page, const std::vector<Device>& devices) {
  const auto each_pool = [&](std::uint64_t PoolUsage::*figure) {
    for (const Device& device : devices) {
      const MemoryUsage usage = device.memory_usage();
      const std::string which =
          fmt::format("device=\"{}\",{}", device.index(), label("name", device.info().name));
      page.add(usage.device.*figure, which + ",pool=\"device\"");
      page.add(usage.pinned.*figure, which + ",pool=\"pinned\"");
    }
  };
  page.family("memory_used_bytes", "gauge", "Of each pool, in use.");
  each_pool(&PoolUsage::bytes_in_use);
  page.family("memory_reserved_bytes", "gauge", "What each pool has taken from the driver.");
  each_pool(&PoolUsage::reserved_bytes);
}

}  // namespace

std::string metrics_text(NodeState& node, const Snapshot& snapshot) {
  Page page;
  RequestMetrics::Counts counts = node.metrics.counts();
  counts.failures[static_cast<std::size_t>(Errc::unauthorized)] += node.hosting->refused_logins();
  add_transfers(page, counts);
  add_memory(page, node.devices);

  std::uint64_t halves = 0;
  std::chrono::nanoseconds oldest{};
  for (const ClientState& client : snapshot.clients) {
    halves += client.halves;
    oldest = std::max(oldest, client.oldest_half);
  }
  const Stats stats = node.runtime.stats();
  page.family("pending_halves", "gauge",
              "Sends, receives, copies and messages that have not settled.")
      .add(halves);
  page.family("oldest_pending_half_age_seconds", "gauge", "The age of the oldest of those.")
      .add(seconds(oldest));
  page.family("pending_operations", "gauge", "Operations that have not settled.")
      .add(stats.pending);
  page.family("failed_turns", "gauge", "Halves that failed unpaired, and keep their turn.")
      .add(stats.failed_turns);
  page.family("dropped_messages_total", "counter", "Messages that were dropped with their space.")
      .add(node.spaces.dropped_messages());
  page.family("compiles_total", "counter", "Runs of a compiler.").add(stats.compiles);
  page.family("kernel_cache_hits_total", "counter", "Kernels that the disk cache had.")
      .add(stats.cache_hits);
  page.family("clients", "gauge", "Clients that are connected.").add(snapshot.clients.size());
  page.family("peer_connected", "gauge", "1 for each known peer that is connected, else 0.");
  for (const PeerInfo& peer : node.hosting->peers())
    page.add(peer.route.has_value() ? 1 : 0, label("peer", peer.name));
  return std::move(page.text);
}

}  // namespace peerlane::node
