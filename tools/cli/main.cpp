#include <fmt/core.h>
#include <peerlane/error.hpp>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "tools/bench/cases.hpp"
#include "tools/cli/commands.hpp"

namespace {

using namespace peerlane;

constexpr int failed = 1;
constexpr int wrong_usage = 2;

void add_output(CLI::App& command, cli::CommonOptions& common, const std::string& examples) {
  command.add_flag("--json", common.json, "Print JSON");
  command.footer("Examples:\n" + examples);
}

void add_login(CLI::App& command, cli::LoginOptions& login) {
  command.add_option("--secret-file", login.secret_file, "For TCP, in place of PEERLANE_SECRET")
      ->type_name("FILE");
  command.add_flag("--tls", login.uses_tls, "If the other end uses TLS");
  command.add_option("--certificate-file", login.tls.certificate_file, "If it asks for one")
      ->type_name("FILE");
  command.add_option("--key-file", login.tls.key_file, "That certificate's")->type_name("FILE");
  command.add_option("--authority-file", login.tls.authority_file, "To check the other end's by")
      ->type_name("FILE");
}

CLI::App& add_serve(CLI::App& app, cli::CommonOptions& common, cli::ServeOptions& options) {
  CLI::App& serve =
      *app.add_subcommand("serve", "Serve this machine's devices to clients and peers");
  serve.add_option("--config", options.config, "The node's configuration")
      ->required()
      ->type_name("FILE");
  serve.add_flag("--check", options.check, "Check it, and start nothing");
  add_output(serve, common,
             "  peerlane serve --config configs/node.json\n"
             "  peerlane serve --config /etc/peerlane/node.json --check");
  return serve;
}

CLI::App& add_status(CLI::App& app, cli::CommonOptions& common, cli::StatusOptions& options) {
  CLI::App& status =
      *app.add_subcommand("status", "Show what nodes and listening runtimes do, and what is stuck");
  status.add_option("url", options.urls, "unix:PATH or tcp://HOST:PORT; several are compared")
      ->required();
  add_login(status, options.login);
  add_output(status, common,
             "  peerlane status unix:/tmp/peerlane-node.sock\n"
             "  peerlane status tcp://node1:7000 --secret-file secret --json\n"
             "  peerlane status tcp://node1:7000 tcp://node2:7000 --secret-file secret");
  return status;
}

CLI::App& add_trace(CLI::App& app, cli::CommonOptions& common, cli::TraceOptions& options) {
  CLI::App& trace = *app.add_subcommand("trace", "Sum up timelines, and merge them for Perfetto");
  trace.add_option("files", options.files, "What PEERLANE_TRACE or start_trace has written")
      ->required();
  trace
      .add_option_function<std::string>(
          "-o,--output", [&](const std::string& path) { options.output = path; },
          "Merge them into this new file")
      ->type_name("FILE");
  add_output(trace, common,
             "  peerlane trace run.pftrace\n  peerlane trace run*.pftrace -o merged.pftrace");
  return trace;
}

void add_common(CLI::App& command, cli::CommonOptions& common, const std::string& examples) {
  const auto split = [&common](const std::string& names) {
    for (std::size_t start = 0; start <= names.size(); start += common.devices.back().size() + 1) {
      common.devices.push_back(names.substr(start, names.find(',', start) - start));
    }
  };
  command
      .add_option_function<std::string>("--devices", split,
                                        "Device names, comma-separated. Default: all GPUs, else "
                                        "the one GPU twice, else two host devices")
      ->type_name("NAMES");
  add_output(command, common, examples);
}

CLI::App& add_selftest(CLI::App& app, cli::CommonOptions& common, cli::SelftestOptions& options) {
  CLI::App& selftest = *app.add_subcommand(
      "selftest", "Check every route of this machine, or check and time those to another");
  // An unset variable of the shell must not turn it into a test of one machine, which would pass.
  const auto is_given = [](const std::string& address) {
    return std::string(address.empty() ? "it is empty; give one like tcp://node1:7000" : "");
  };
  auto* const url =
      selftest.add_option("address", options.url, "tcp://HOST:PORT of another machine's --listen")
          ->check(is_given);
  selftest.add_option("--listen", options.listen, "Wait here for another machine's selftest")
      ->type_name("ADDRESS")
      ->check(is_given)
      ->excludes(url);
  selftest
      .add_option_function<unsigned>(
          "--wait", [&](unsigned seconds) { options.wait_seconds = seconds; },
          "For the other machine. Default: 30, or with --listen for ever")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 1 << 20));
  add_login(selftest, options.login);
  add_common(selftest, common,
             "  peerlane selftest\n  peerlane selftest --devices cuda:0,cuda:3 --json\n"
             "  peerlane selftest --listen tcp://0.0.0.0:7000 --secret-file secret  # on node1\n"
             "  peerlane selftest tcp://node1:7000 --secret-file secret             # on node2");
  return selftest;
}

void add_bench(CLI::App& app, cli::CommonOptions& common, cli::BenchOptions& options) {
  CLI::App& bench = *app.add_subcommand("bench", "Measure peerlane beside a hand-written baseline");
  std::vector<std::string> names;
  std::string summaries;
  for (const bench::Case& each : bench::cases()) {
    summaries += fmt::format("{}{}: {}", names.empty() ? "" : "\n", each.name, each.summary);
    names.emplace_back(each.name);
  }
  bench.add_option("case", options.name, summaries)->required()->check(CLI::IsMember(names));
  bench
      .add_option_function<std::string>(
          "--sizes", [&](const std::string& text) { options.sizes = text; },
          "A list (4K,1M) or a range (4K:1G)")
      ->type_name("SIZES");
  bench
      .add_option_function<std::string>(
          "--plot", [&](const std::string& path) { options.plot = path; }, "Draw the curves")
      ->type_name("FILE.svg");
  bench
      .add_option("--copy-sms", options.copy_sms, "The multiprocessors that copy kernels may take")
      ->check(CLI::Range(0, 1 << 20));
  bench.add_option("--route", options.route, "Insist on a route")
      ->check(CLI::IsMember({"direct", "staged", "ipc", "tcp", "ucx"}));
  bench.add_option("--burst", options.burst, "For `small`: the transfers of each burst")
      ->check(CLI::Range(1, 1 << 18));
  bench.add_option("--seconds", options.seconds, "The least time for each row")
      ->capture_default_str();
  auto* const processes = bench
                              .add_option("--processes", options.processes,
                                          "With 2, the second device is in a process of its own")
                              ->check(CLI::Range(1, 2));
  auto* const listen =
      bench
          .add_option("--listen", options.listen,
                      "Send to another machine's --connect, and report; TCP needs PEERLANE_SECRET")
          ->type_name("ADDRESS")
          ->excludes(processes);
  bench.add_option("--connect", options.connect, "Receive from that --listen")
      ->type_name("ADDRESS")
      ->excludes(processes)
      ->excludes(listen);
  bench.add_flag("--wrapped", options.wrapped, "Send memory that the other process cannot map");
  bench.add_flag("--tls", options.tls, "Encrypt between the two");
  add_common(bench, common,
             "  peerlane bench transfer --devices cuda:0,cuda:1 --sizes 4K:1G\n"
             "  peerlane bench transfer --route staged --sizes 512M\n"
             "  peerlane bench small --sizes 4K:1G --plot small.svg\n"
             "  peerlane bench transfer --processes 2 --sizes 256M\n"
             "  peerlane bench launch --json");
}

int run(int argc, char** argv) {
  CLI::App app("Moves data between GPUs and runs kernels on them.", "peerlane");
  app.set_version_flag("--version", "peerlane " PEERLANE_VERSION);
  app.require_subcommand(1);
  app.footer(
      "Examples:\n  peerlane devices\n  peerlane bench transfer\n\nExit status: 0 done, 1 failed, "
      "2 wrong usage or configuration.");
  cli::CommonOptions common;

  CLI::App& devices =
      *app.add_subcommand("devices", "List the devices, adapters and links, and each pair's route");
  add_common(devices, common,
             "  peerlane devices\n  peerlane devices --devices cuda:0,host --json");

  cli::SelftestOptions testing;
  const CLI::App& selftest = add_selftest(app, common, testing);
  cli::BenchOptions benching;
  add_bench(app, common, benching);
  cli::ServeOptions serving;
  const CLI::App& serve = add_serve(app, common, serving);
  cli::StatusOptions asking;
  const CLI::App& status = add_status(app, common, asking);
  cli::TraceOptions merging;
  const CLI::App& trace = add_trace(app, common, merging);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : wrong_usage;
  }
  if (selftest.parsed()) return cli::run_selftest(common, testing);
  if (serve.parsed()) return cli::run_serve(common, serving);
  if (status.parsed()) return cli::run_status(common, asking);
  if (trace.parsed()) return cli::run_trace(common, merging);
  return devices.parsed() ? cli::run_devices(common) : cli::run_bench(common, benching);
}

}  // namespace

int main(int argc, char** argv) {
  setenv("UCX_LOG_FILE", "stderr", 0);  // It would write into the JSON.
  int status = failed;
  const Failure failure = attempt([&] { status = run(argc, argv); });
  if (failure) {
    log::plain(fmt::format("peerlane: {}", failure->what()));
    const Errc code = failure->code();
    return code == Errc::invalid_argument || code == Errc::not_found ? wrong_usage : failed;
  }
  if (std::fflush(stdout) == 0) return status;
  std::perror("peerlane: cannot write the output");
  return failed;
}
