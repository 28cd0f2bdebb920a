#include "tools/cli/selftest_results.hpp"

#include <sys/utsname.h>

#include "base/files.hpp"
#include "tools/cli/topology_output.hpp"

namespace peerlane::cli {
namespace {

std::string text_of(const Json& value) {
  return printable(value.is_string() ? value.get<std::string>() : value.dump());
}

}  // namespace

Json describe_machine(const Runtime& runtime) {
  utsname system{};
  uname(&system);
  std::string driver = "none found";
  attempt([&] { driver = read_file("/proc/driver/nvidia/version"); });
  Json machine = {
      {"host", system.nodename},
      {"peerlane", PEERLANE_VERSION},
      {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
      {"driver", driver.substr(0, driver.find('\n'))},
      {"adapters", describe_adapters()}};
  for (std::size_t i = 0; i < runtime.device_count(); ++i)
    machine["devices"].push_back(to_json(runtime.device(i).info()));
  return machine;
}

void print_machine(const Json& machine) {
  for (const char* key : {"host", "peerlane", "system", "driver"})
    fmt::print("{}: {}\n", key, text_of(machine.at(key)));
  for (int index = 0; const Json& device : machine.at("devices"))
    fmt::print("device {}: {}, {}, {}\n", index++, text_of(device.at("name")),
               text_of(device.at("model")), text_of(device.at("architecture")));
  for (const Json& adapter : machine.at("adapters"))
    fmt::print("adapter {}: {}\n", text_of(adapter.at("name")),
               printable(summarize_ports(adapter)));
  fmt::print("\n");
}

Json SelftestResults::verdict(const Failure& failure, const std::string& detail) {
  if (!failure) return verdict_of("passed", detail);
  constexpr std::string_view refused = "was insisted on, but ";
  const std::string text = failure->what();
  if (const auto at = text.find(refused);
      failure->code() == Errc::unavailable && at != std::string::npos) {
    const std::string reason = text.substr(at + refused.size());
    return verdict_of("absent", reason.substr(0, reason.find("; leave")));
  }
  Json failed = verdict_of("failed", text);
  if (failure->code() == Errc::timeout) failed["timed_out"] = true;
  return failed;
}

void SelftestResults::note(std::string_view check, const Json& from, const Json& to,
                           const Json& verdict) {
  failures_ += verdict.at("result") == "failed" ? 1U : 0U;
  if (verdict.contains("timed_out")) timed_out_.emplace(check);
  checks_.push_back({{"check", check}, {"from", from}, {"to", to}});
  checks_.back().update(verdict);
  if (as_json_) return;
  const int width = from.is_string() ? 10 : 4;
  const auto print_row = [width](const auto&... cells) {
    fmt::print("{1:<7} {2:>{0}} {3:>{0}}  {4:<8} {5}\n", width, cells...);
  };
  if (checks_.size() == 1) print_row("check", "from", "to", "result", "detail");
  std::string detail = text_of(verdict.at("detail"));
  if (verdict.contains("latency_us"))
    detail = fmt::format("{:.0f} us, {:.2f} GB/s; {}", verdict["latency_us"].get<double>(),
                         verdict.at("gigabytes_per_second").get<double>(), detail);
  print_row(check, text_of(from), text_of(to), text_of(verdict.at("result")), detail);
  std::fflush(stdout);
}

Json SelftestResults::skipped(std::string_view check) const {
  return timed_out_.contains(check) ? verdict_of("skipped", "this route has timed out before")
                                    : Json();
}

int SelftestResults::conclude(Json document) const {
  const double took = seconds(Clock::now() - start_);
  document.update({{"checks", checks_}, {"failures", failures_}, {"seconds", took}});
  as_json_
      ? print_json(document)
      : fmt::print("\n{} of {} checks failed, in {:.1f} s.\n", failures_, checks_.size(), took);
  return failures_ == 0 ? 0 : 1;
}

}  // namespace peerlane::cli
