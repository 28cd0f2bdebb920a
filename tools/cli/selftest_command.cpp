#include "tools/cli/commands.hpp"
#include "tools/cli/own_node.hpp"
#include "tools/cli/selftest_checks.hpp"
#include "tools/cli/selftest_remote.hpp"
#include "tools/cli/selftest_results.hpp"

namespace peerlane::cli {
namespace {

class Selftest {
 public:
  explicit Selftest(SelftestResults& results) : results_(results) {}

  void within(const Runtime& runtime) {
    const std::size_t count = runtime.device_count();
    for (std::size_t i = 0; i < count; ++i)
      results_.note("kernel", i, i,
                    SelftestResults::verdict(attempt([&] { check_kernel(runtime.device(i)); })));
    for (std::size_t from = 0; from < count; ++from) {
      for (std::size_t to = 0; to < count; ++to) {
        const Device one = runtime.device(from);
        const Device other = runtime.device(to);
        try_route(one, other, Route::direct);
        try_route(one, other, Route::staged);
      }
    }
  }

  void with_second_process(Runtime& runtime, const std::vector<std::string>& names) {
    const OwnNode node(names);
    const Runtime client = connect(node.url());
    client.add_peer("selftest", "");
    runtime.add_peer(OwnNode::name, node.url());
    for (const Route route : {Route::ipc, Route::tcp, Route::ucx}) {
      for (std::size_t from = 0; from < names.size(); ++from) {
        for (std::size_t to = 0; to < names.size(); ++to)
          try_route(runtime.device(from), client.device(to), route, OwnNode::name, "selftest");
      }
    }
    runtime.close();  // Or it would tell of the node's end.
  }

 private:
  void try_route(const Device& from, const Device& to, Route route, const char* receiver = "",
                 const char* sender = "") {
    Json verdict = results_.skipped(to_string(route));
    if (verdict.is_null()) {
      Report report;
      const RouteCheck check{
          {from, receiver}, {to, sender}, route, next_id_ += RouteCheck::id_count};
      const Failure failure = attempt([&] { report = check_route(check); });
      verdict = SelftestResults::verdict(failure, report.reason);
    }
    results_.note(to_string(route), from.index(), to.index(), verdict);
  }

  SelftestResults& results_;
  std::uint64_t next_id_ = 0;
};

}  // namespace

int run_selftest(const CommonOptions& common, const SelftestOptions& options) {
  if (!options.url.empty() || !options.listen.empty()) return run_remote_selftest(common, options);
  if (options.wait_seconds || options.login.wanted_tls() || !options.login.secret_file.empty())
    raise(Errc::invalid_argument,
          "those options are for two machines; give an address, or --listen");

  SelftestResults results(common.json);
  const Selection selection = select_devices(common.devices);
  Runtime runtime({.devices = selection.names, .name = "selftest"});
  const Json machine = describe_machine(runtime);
  if (!common.json) print_machine(machine);

  Selftest test(results);
  test.within(runtime);
  if (const Failure failure = attempt([&] { test.with_second_process(runtime, selection.names); }))
    results.note("process", 0, 0, SelftestResults::verdict(failure));
  return results.conclude(machine);
}

}  // namespace peerlane::cli
