#include <fmt/core.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/thread.hpp"
#include "tools/bench/cases.hpp"
#include "tools/bench/sizes.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"

namespace peerlane::cli {
namespace {

using bench::Result;

const std::map<std::string, void (*)(const bench::Setup&)> cases = {
    {"transfer", bench::run_transfer}, {"launch", bench::run_launch},
    {"idle", bench::run_idle},         {"memory", bench::run_memory},
    {"compile", bench::run_compile},   {"kernels", bench::run_kernels}};

/// What a transfer's figure is a figure of.
std::string link_of(const DeviceInfo& from, const DeviceInfo& to) {
  if (from.uuid.empty() && to.uuid.empty()) return "host memory, no GPU";
  if (from.uuid.empty() || to.uuid.empty()) return "between a GPU and the host";
  return from.uuid == to.uuid ? "same GPU, not a link between GPUs" : "between two GPUs";
}

Json row_json(const Result& result) {
  Json row = {{"case", result.name},
              {"bytes", result.bytes},
              {"route", result.route},
              {"p50_us", result.own.percentile(50)},
              {"p99_us", result.own.percentile(99)},
              {"baseline", result.baseline},
              {"baseline_us", result.bare.percentile(50)},
              {"wrong_bytes", result.wrong_bytes},
              {"samples", result.own.count()}};
  for (const auto& [name, value] : result.figures) row[name] = value;
  return row;
}

constexpr std::string_view row_format =
    "{:<11} {:>8} {:<6} {:>10} {:>10} {:>8}  {:<21} {:>10} {:>8} {:>6}\n";

void print_row(const Result& result) {
  const double own = result.own.percentile(50);
  const double bare = result.bare.percentile(50);
  const auto number = [](double value) {
    return fmt::format("{:.{}f}", value, value < 0.1 ? 4 : value < 10 ? 3 : 1);
  };
  const bool moves = result.bytes > 0;
  fmt::print(
      row_format, result.name, moves ? bench::format_size(result.bytes) : "-",
      result.route == "none" ? "-" : result.route, number(own), number(result.own.percentile(99)),
      moves && result.name != "allocate" ? number(static_cast<double>(result.bytes) / own / 1e3)
                                         : "-",
      result.baseline, number(bare), number(own / bare), result.wrong_bytes);
  for (const auto& [name, value] : result.figures) fmt::print("  {}: {:.9g}\n", name, value);
  std::fflush(stdout);
}

}  // namespace

int run_bench(const CommonOptions& common, const BenchOptions& options) {
  std::vector<std::uint64_t> sizes;
  if (!options.sizes.empty()) sizes = bench::parse_sizes(options.sizes);
  const Selection selection = select_devices(common.devices);
  const Runtime runtime({.devices = selection.names});
  const auto time =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(options.seconds));
  bench::Setup setup{
      .runtime = runtime, .sizes = sizes, .route = {}, .time_per_row = time, .report = {}};
  if (!options.route.empty())
    setup.route = options.route == "direct" ? Route::direct : Route::staged;

  const DeviceInfo from = setup.from().info();
  const DeviceInfo to = setup.to().info();
  if (sizes.empty() && options.name == "memory")
    setup.sizes = bench::parse_sizes(from.uuid.empty() ? "64M" : "512M");
  if (sizes.empty() && options.name == "kernels")
    setup.sizes = bench::parse_sizes(from.uuid.empty() ? "1M" : "1G");
  if (setup.sizes.empty())
    setup.sizes = bench::parse_sizes(from.uuid.empty() || to.uuid.empty() ? "4K:64M" : "4K:1G");
  const bool transfers = options.name == "transfer" || options.name == "idle";
  const std::string link = link_of(from, to);

  Json document = {
      {"hardware",
       {{"devices", Json::array()}, {"selection", selection.reason}, {"cores", usable_cores()}}},
      {"results", Json::array()}};
  for (std::size_t i = 0; i < runtime.device_count(); ++i) {
    document["hardware"]["devices"].push_back(to_json(runtime.device(i).info()));
  }
  if (!common.json) {
    print_selection(selection);
    if (!transfers) {
      fmt::print("On {} ({}); times are for each operation.\n\n", from.name, from.model);
    } else {
      fmt::print("From {} ({}) to {} ({}): {}.\n\n", from.name, from.model, to.name, to.model,
                 link);
    }
    fmt::print(row_format, "case", "size", "route", "p50 us", "p99 us", "GB/s", "baseline",
               "p50 us", "x time", "wrong");
  }

  std::uint64_t wrong_bytes = 0;
  setup.report = [&](const Result& result) {
    wrong_bytes += result.wrong_bytes;
    Json row = row_json(result);
    if (transfers) row["link"] = link;
    document["results"].push_back(row);
    if (!common.json) print_row(result);
  };
  cases.at(options.name)(setup);

  if (common.json) print_json(document);
  if (wrong_bytes > 0) fmt::print(stderr, "peerlane: {} bytes were wrong\n", wrong_bytes);
  return wrong_bytes > 0 ? 1 : 0;
}

}  // namespace peerlane::cli
