#include <fmt/core.h>

#include <cstdio>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>

#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "base/thread.hpp"
#include "net/handshake.hpp"
#include "tools/bench/cases.hpp"
#include "tools/bench/sizes.hpp"
#include "tools/bench/two_processes.hpp"
#include "tools/cli/bench_table.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/own_node.hpp"
#include "tools/cli/progress.hpp"
#include "tools/cli/second_process.hpp"

namespace peerlane::cli {
namespace {

using bench::Result;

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
  if (!result.mover.empty()) row["mover"] = result.mover;
  if (result.piece_bytes > 0) row["piece_bytes"] = result.piece_bytes;
  if (result.pair) row.update({{"from", result.pair->first}, {"to", result.pair->second}});
  for (const auto& [name, value] : result.figures) row[name] = value;
  return row;
}

Json hardware_json(const Runtime& runtime, const Selection& selection) {
  Json hardware = {
      {"devices", Json::array()}, {"selection", selection.reason}, {"cores", usable_cores()}};
  for (std::size_t i = 0; i < runtime.device_count(); ++i)
    hardware["devices"].push_back(to_json(runtime.device(i).info()));
  return hardware;
}

std::string scene_of(const bench::Case& chosen, const bench::Setup& setup) {
  const DeviceInfo from = setup.from().info();
  const DeviceInfo to = setup.to().info();
  if (!chosen.transfers)
    return fmt::format("On {} ({}); times are for each operation.", from.name, from.model);
  if (chosen.run == bench::run_matrix && setup.runtime.device_count() > 2)
    return fmt::format("Among {} devices, numbered as listed.", setup.runtime.device_count());
  return fmt::format("From {} ({}) to {} ({}): {}.", from.name, from.model, to.name, to.model,
                     link_of(from, to));
}

std::optional<Route> route_of(const BenchOptions& options) {
  for (const Route route : {Route::direct, Route::staged, Route::tcp, Route::ipc, Route::ucx}) {
    if (options.route == to_string(route)) return route;
  }
  return {};
}

RuntimeOptions runtime_options(const BenchOptions& options, const Selection& selection) {
  RuntimeOptions wanted{.devices = selection.names, .limits = {.copy_sms = options.copy_sms}};
  const bool starts_second = options.processes == 2;
  if (!starts_second && options.listen.empty() && options.connect.empty()) {
    if (options.tls || options.wrapped || route_of(options) > Route::staged)
      raise(
          Errc::invalid_argument,
          "--tls, --wrapped and --route tcp, ipc or ucx need --processes 2, --listen or --connect");
    return wanted;
  }
  if (!bench::runs_between_processes(options.name))
    raise(Errc::invalid_argument,
          "`{}` runs in one process; two can run `transfer`, `small`, `blocks` and `plan`",
          options.name);
  wanted.devices.resize(1);
  wanted.name = options.connect.empty() ? bench::sender_name : bench::receiver_name;
  wanted.listen = starts_second ? "tcp://127.0.0.1:0" : options.listen;
  if (options.tls) wanted.tls.emplace();
  // As between machines, the frames too go by socket.
  if (wanted.name == bench::sender_name && route_of(options).value_or(Route::ipc) != Route::ipc)
    wanted.limits.ipc_mappings = 0;
  if (starts_second) {
    for (std::random_device random; wanted.secret.size() < 64;)
      wanted.secret += fmt::format("{:08x}", random());
  } else {
    wanted.secret = environment("PEERLANE_SECRET");
  }
  if (net::Credentials(wanted.secret, false).secret.empty() &&
      (options.listen + options.connect).starts_with("tcp:")) {
    raise(Errc::invalid_argument,
          "TCP needs a secret; set PEERLANE_SECRET to the same long, random text on both machines");
  }
  return wanted;
}

/// Waits for the receiver, which it may have to start. Returns what the figures are figures of.
std::string find_receiver(const Runtime& runtime, const BenchOptions& options,
                          const Selection& selection, const std::string& secret,
                          std::optional<SecondProcess>& second) {
  if (options.processes == 1) {
    fmt::print(stderr, "peerlane: waiting for `peerlane bench {} --connect {}`\n", options.name,
               runtime.address());
    bench::meet_receiver(runtime, forever);
    return "to the process that connected to " + runtime.address();
  }
  std::vector<std::string> arguments{
      "bench",      options.name,
      "--connect",  runtime.address(),
      "--devices",  selection.names[selection.names.size() > 1 ? 1 : 0],
      "--copy-sms", std::to_string(std::min<std::uint64_t>(options.copy_sms, 1 << 20))};
  if (options.tls) arguments.emplace_back("--tls");
  second.emplace(arguments, secret);
  const std::string uuid = bench::meet_receiver(runtime, std::chrono::minutes(1));
  return link_of(runtime.device(0).info(), {.uuid = uuid}) +
         "; two processes over loopback or shared memory, not a network";
}

/// Before the run, which may be long.
void check_writable(const std::string& path) {
  const std::filesystem::path file = std::filesystem::absolute(path);
  const std::filesystem::path tried = std::filesystem::exists(file) ? file : file.parent_path();
  if (file.extension() != ".svg" || std::filesystem::is_directory(file) ||
      access(tried.c_str(), W_OK) != 0)
    raise(Errc::invalid_argument,
          "--plot cannot write {}; name a FILE.svg in a folder that you may write to", quote(path));
}

}  // namespace

int run_bench(const CommonOptions& common, const BenchOptions& options) {
  const auto all = bench::cases();
  const bench::Case& chosen = *std::find_if(
      all.begin(), all.end(), [&](const auto& each) { return each.name == options.name; });
  if (!(options.seconds >= 0 && options.seconds <= 3600))
    raise(Errc::invalid_argument, "--seconds is {}; give 0 to 3600", options.seconds);
  if (options.sizes && chosen.gpu_sizes == nullptr)
    raise(Errc::invalid_argument, "`{}` takes no --sizes; leave them out", chosen.name);
  if (options.burst && chosen.run != bench::run_small)
    raise(Errc::invalid_argument, "only `small` takes --burst; leave it out");
  const auto sizes =
      options.sizes ? bench::parse_sizes(*options.sizes) : std::vector<std::uint64_t>();
  if (options.plot) check_writable(*options.plot);

  const Selection selection = select_devices(common.devices);
  const RuntimeOptions wanted = runtime_options(options, selection);
  const Runtime runtime(wanted);
  const auto time =
      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(options.seconds));
  bench::Setup setup{
      runtime, sizes, route_of(options),
      time,    {},    [](const std::string& note) { fmt::print(stderr, "peerlane: {}\n", note); }};
  setup.uses_tls = options.tls;
  setup.burst = options.burst;
  if (!options.connect.empty()) {
    runtime.add_peer(bench::sender_name, options.connect);
    bench::run_as_receiver(setup);
    return 0;
  }
  std::optional<OwnNode> node;
  if (chosen.run == bench::run_node)
    setup.node_url = node.emplace(std::vector{selection.names[0]}).url();
  std::optional<SecondProcess> second;
  const std::string peer_link =
      wanted.name.empty() ? "" : find_receiver(runtime, options, selection, wanted.secret, second);
  const std::string scene = peer_link.empty()
                                ? scene_of(chosen, setup)
                                : fmt::format("From {} ({}): {}.", setup.from().info().name,
                                              setup.from().info().model, peer_link);
  const bool on_host =
      setup.from().info().uuid.empty() || (chosen.transfers && setup.to().info().uuid.empty());
  if (!options.sizes && chosen.gpu_sizes != nullptr)
    setup.sizes = bench::parse_sizes(on_host ? chosen.host_sizes : chosen.gpu_sizes);

  if (!common.json) {
    print_selection(selection);
    fmt::print("{}\n\n", scene);
    print_heading();
  }
  std::vector<Result> results;
  {
    Progress progress(chosen.name);
    setup.report = [&](const Result& result) {
      results.push_back(result);
      progress.count_row([&] {
        if (!common.json) print_row(result);
      });
    };
    peer_link.empty() ? chosen.run(setup)
                      : bench::run_as_sender(setup, chosen.name, options.wrapped);
  }

  std::uint64_t wrong_bytes = 0;
  Json rows = Json::array();
  for (const Result& result : results) {
    wrong_bytes += result.wrong_bytes;
    rows.push_back(row_json(result));
    const auto [from, to] = result.pair.value_or(std::pair(setup.sender, setup.receiver));
    if (chosen.transfers)
      rows.back()["link"] = !peer_link.empty()
                                ? peer_link
                                : link_of(runtime.device(from).info(), runtime.device(to).info());
  }
  common.json ? print_json({{"hardware", hardware_json(runtime, selection)}, {"results", rows}})
              : print_matrices(results, runtime.device_count());
  if (options.plot) write_file(*options.plot, plot_svg(results, scene));
  if (wrong_bytes > 0) fmt::print(stderr, "peerlane: {} bytes were wrong\n", wrong_bytes);
  return wrong_bytes > 0 ? 1 : 0;
}

}  // namespace peerlane::cli
