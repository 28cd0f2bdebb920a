#include <sys/utsname.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/clock.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/own_node.hpp"
#include "tools/cli/selftest_checks.hpp"

namespace peerlane::cli {
namespace {

Json describe_machine() {
  utsname system{};
  uname(&system);
  std::string driver = "none found";
  attempt([&] { driver = read_file("/proc/driver/nvidia/version"); });
  return {{"peerlane", PEERLANE_VERSION},
          {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
          {"driver", driver.substr(0, driver.find('\n'))}};
}

class Selftest {
 public:
  explicit Selftest(bool prints) : prints_(prints) {}

  void within(const Runtime& runtime) {
    const std::size_t count = runtime.device_count();
    for (std::size_t i = 0; i < count; ++i) {
      const Failure failure = attempt([&] { check_kernel(runtime.device(i)); });
      note("kernel", i, i, failure ? "failed" : "passed", failure ? failure->what() : "");
    }
    for (std::size_t from = 0; from < count; ++from) {
      for (std::size_t to = 0; to < count; ++to) {
        const RouteEnd one{runtime.device(from)};
        const RouteEnd other{runtime.device(to)};
        const RouteInfo best = runtime.route(one.device, other.device);
        best.route == Route::direct ? try_route(one, other, Route::direct)
                                    : note("direct", from, to, "absent", best.reason);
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
          try_route({runtime.device(from), OwnNode::name}, {client.device(to), "selftest"}, route);
      }
    }
    runtime.close();  // Or it would tell of the node's end.
  }

  void note(std::string_view check, std::size_t from, std::size_t to, std::string_view result,
            const std::string& detail) {
    failures += result == "failed" ? 1U : 0U;
    checks.push_back(
        {{"check", check}, {"from", from}, {"to", to}, {"result", result}, {"detail", detail}});
    if (prints_)
      fmt::print("{:<7} {:>4} {:>3}  {:<8} {}\n", check, from, to, result, printable(detail));
    std::fflush(stdout);
  }

  Json checks = Json::array();
  unsigned failures = 0;

 private:
  void try_route(const RouteEnd& from, const RouteEnd& to, Route route) {
    const auto conclude = [&](std::string_view result, const std::string& detail) {
      note(to_string(route), from.device.index(), to.device.index(), result, detail);
    };
    if (timed_out_.contains(route)) return conclude("skipped", "this route has timed out before");
    Report report;
    const Failure failure = attempt([&] { report = check_route(from, to, route, next_id_); });
    if (!failure) return conclude("passed", std::string(report.reason));
    if (failure->code() == Errc::timeout) timed_out_.insert(route);
    const bool is_absent = failure->code() == Errc::unavailable &&
                           std::strstr(failure->what(), "was insisted on") != nullptr;
    conclude(is_absent ? "absent" : "failed", failure->what());
  }

  const bool prints_;
  std::uint64_t next_id_ = 1;
  std::set<Route> timed_out_;
};

}  // namespace

int run_selftest(const CommonOptions& common) {
  const Time start = Clock::now();
  const Selection selection = select_devices(common.devices);
  Runtime runtime({.devices = selection.names, .name = "selftest"});
  Json document = describe_machine();
  if (!common.json) {
    for (const auto& [key, value] : document.items())
      fmt::print("{}: {}\n", key, value.get<std::string>());
  }
  for (std::size_t i = 0; i < runtime.device_count(); ++i) {
    const DeviceInfo info = runtime.device(i).info();
    document["devices"].push_back(to_json(info));
    if (!common.json)
      fmt::print("device {}: {}, {}, {}\n", i, info.name, info.model, info.architecture);
  }
  if (!common.json) fmt::print("\ncheck   from  to  result   detail\n");

  Selftest test(!common.json);
  test.within(runtime);
  if (const Failure failure = attempt([&] { test.with_second_process(runtime, selection.names); }))
    test.note("process", 0, 0, "failed", failure->what());

  const double took = seconds(Clock::now() - start);
  document.update({{"checks", test.checks}, {"failures", test.failures}, {"seconds", took}});
  common.json ? print_json(document)
              : fmt::print("\n{} of {} checks failed, in {:.1f} s.\n", test.failures,
                           test.checks.size(), took);
  return test.failures == 0 ? 0 : 1;
}

}  // namespace peerlane::cli
