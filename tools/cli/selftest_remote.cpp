#include "tools/cli/selftest_remote.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "net/address.hpp"
#include "tools/cli/selftest_checks.hpp"
#include "tools/cli/selftest_results.hpp"

namespace peerlane::cli {
namespace {

using namespace std::chrono_literals;

constexpr const char* listener = "listener";
constexpr const char* caller = "caller";

/// The two ends take the same steps in the same order, and compare notes after each.
class RemoteSelftest {
 public:
  RemoteSelftest(const Runtime& runtime, bool listens)
      : runtime_(runtime), own_(listens ? listener : caller), other_(listens ? caller : listener) {}

  /// Gives the other end `own`, and returns what that has given.
  [[nodiscard]] Json exchange(const Json& own, Timeout timeout = Timeout::unless_lost(3min)) const {
    const std::string text = own.dump(-1, ' ', false, Json::error_handler_t::replace);
    const MessageOptions options{.peer = other_, .timeout = timeout};
    const auto sent = runtime_.send_message(0, std::as_bytes(std::span(text)), options);
    const Message answer = runtime_.receive_message(0, options).get();
    attempt([&] { sent.get(); });  // After the last exchange, the other end may have gone.
    return Json::parse(
        std::string_view(reinterpret_cast<const char*>(answer.data()), answer.size()));
  }

  /// Each device of the machine that has more meets one of the other's.
  void run(std::size_t others_devices, SelftestResults& results) {
    const std::size_t count = runtime_.device_count();
    for (const auto route :
         std::initializer_list<std::optional<Route>>{Route::ipc, Route::tcp, Route::ucx, {}}) {
      const std::string_view name = route ? to_string(*route) : "default";
      for (std::size_t i = 0; i < std::max(count, others_devices); ++i) {
        const RouteEnd here{runtime_.device(i % count), other_};
        const std::string near = fmt::format("{} {}", own_, i % count);
        const std::string far = fmt::format("{} {}", other_, i % others_devices);
        for (const char* sender : {caller, listener}) {
          const bool sends = own_ == sender;
          Json verdict = results.skipped(name);
          if (verdict.is_null())
            verdict = try_route({sends ? here : RouteEnd{}, sends ? RouteEnd{} : here, route});
          results.note(name, sends ? near : far, sends ? far : near, verdict);
        }
      }
    }
  }

 private:
  Json try_route(RouteCheck check) {
    const bool sends = check.from.device.has_value();
    Report report;
    check.first_id = next_id_ += RouteCheck::id_count;
    Failure failure = attempt([&] { report = check_route(check); });
    const std::string detail =
        check.route ? report.reason : fmt::format("{}: {}", to_string(report.route), report.reason);
    Json verdict = agree(SelftestResults::verdict(failure, detail), sends);
    if (verdict.at("result") != "passed" || !check.route) return verdict;

    RouteSpeed speed;
    check.first_id = next_id_ += RouteCheck::id_count;
    failure = attempt([&] { speed = time_route(check); });
    verdict = SelftestResults::verdict(failure, detail);
    if (!failure)
      verdict.update(
          {{"latency_us", speed.latency_us}, {"gigabytes_per_second", speed.gigabytes_per_second}});
    return agree(verdict, sends);
  }

  /// The receiver knows of wrong bytes, and the sender the times. A side whose partner has given up
  /// only times out, so then the partner's word counts.
  [[nodiscard]] Json agree(const Json& own, bool sends) const {
    const Json others = exchange(own);
    const Json& senders = sends ? own : others;
    const Json& receivers = sends ? others : own;
    const bool sender_has_cause =
        senders.at("result") == "failed" && receivers.contains("timed_out");
    return receivers.at("result") == "passed" || sender_has_cause ? senders : receivers;
  }

  const Runtime& runtime_;
  const std::string own_;
  const std::string other_;
  std::uint64_t next_id_ = 0;
};

void invite(const Runtime& runtime, const SelftestOptions& options, const std::string& host) {
  net::Url url = net::Url::parse(runtime.address());
  if (url.host == "0.0.0.0" || url.host == "::") url.host = host;
  log::plain(fmt::format(
      "Waiting. On the other machine, with the same secret, run: peerlane selftest {}{}",
      url.text(), options.login.wanted_tls() ? " --tls" : ""));
}

[[noreturn]] void explain(const Failure& failure, const Runtime& runtime,
                          const SelftestOptions& options) {
  const char* advice =
      "start `peerlane selftest --listen` there, and check the address and the firewall";
  if (!options.listen.empty()) advice = "check the other machine's output, and the firewall";
  if (failure->code() == Errc::unauthorized)
    advice = "give both the same secret, and --tls to both or to neither";
  std::string cause = runtime.peers().at(0).reason;
  if (cause.empty())
    cause = failure->code() == Errc::timeout ? "the wait is over" : failure->what();
  raise(Errc::unavailable, "no selftest has answered [{}]; {}", cause, advice);
}

}  // namespace

int run_remote_selftest(const CommonOptions& common, const SelftestOptions& options) {
  const bool listens = !options.listen.empty();
  const std::string address = net::Url::parse(listens ? options.listen : options.url).text();
  RuntimeOptions wanted{.name = listens ? listener : caller,
                        .listen = options.listen,
                        .secret = options.login.secret_for(address),
                        .tls = options.login.wanted_tls()};
  wanted.devices = select_devices(common.devices).names;
  if (common.devices.empty() && wanted.devices.front() == wanted.devices.back())
    wanted.devices.resize(1);
  Runtime runtime(wanted);
  runtime.add_peer(listens ? caller : listener, options.url);
  const Json own = describe_machine(runtime);
  if (listens) invite(runtime, options, own.at("host"));

  RemoteSelftest test(runtime, listens);
  Json other;
  const Timeout wait = listens && !options.wait_seconds
                           ? Timeout(forever)
                           : Timeout(std::chrono::seconds(options.wait_seconds.value_or(30)));
  if (const Failure failure = attempt([&] { other = test.exchange(own, wait); }))
    explain(failure, runtime, options);
  if (other.value("peerlane", "") != PEERLANE_VERSION || other["devices"].empty())
    raise(Errc::unavailable, "the other machine has peerlane {}, and this one {}; use one version",
          quote(other.value("peerlane", "")), PEERLANE_VERSION);

  const Json machines = {{listener, listens ? own : other}, {caller, listens ? other : own}};
  for (const char* end : {listener, caller}) {
    if (common.json) break;
    fmt::print("The {}\n", end);
    print_machine(machines.at(end));
  }
  SelftestResults results(common.json);
  if (const Failure failure = attempt([&] { test.run(other["devices"].size(), results); }))
    results.note("link", caller, listener, SelftestResults::verdict(failure));
  return results.conclude(machines);
}

}  // namespace peerlane::cli
