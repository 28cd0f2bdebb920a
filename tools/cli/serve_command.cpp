#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/line_writer.hpp"
#include "base/log.hpp"
#include "base/thread.hpp"
#include "net/crypto.hpp"
#include "node/node.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/output.hpp"

namespace peerlane::cli {
namespace {

/// What a stop may take beyond its time to drain.
constexpr std::chrono::seconds last_wait{5};

/// Each client takes a descriptor, and the usual soft limit is only 1,024.
void allow_many_descriptors() {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

/// Blocks the signals that stop the node, so that they wait to be asked for.
sigset_t hold_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  // A blocked signal is kept even if it is ignored, as this one is under `nohup`.
  if (struct sigaction hangup{};
      sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
    sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // Whoever reads the log may go.
  return signals;
}

std::string announcement(const node::Node& node, const node::Config& config, bool json) {
  if (json) {
    const Json line = {{"name", config.runtime.name},
                       {"listen", node.addresses()},
                       {"metrics", node.metrics_address()}};
    return line.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
  }
  std::string text;
  for (const std::string& address : node.addresses())
    text += fmt::format("{} is serving on {}\n", quote(config.runtime.name), address);
  if (!config.metrics.empty())
    text += fmt::format("Its metrics are at http://{}/metrics\n", node.metrics_address());
  return text;
}

/// A terminal that closes may send SIGHUP twice, so that one does not count.
bool is_told_to_hurry(const sigset_t& signals) {
  const timespec now{};
  const int number = sigtimedwait(&signals, nullptr, &now);
  return number > 0 && number != SIGHUP;
}

}  // namespace

int run_serve(const CommonOptions& common, const ServeOptions& options) {
  const node::Config config = node::read_config(options.config);
  const Failure outdated =
      config.runtime.tls ? attempt([&] { net::check_validity(*config.runtime.tls); }) : nullptr;
  if (options.check) {
    if (outdated) raise(outdated->code(), "{}: {}", printable(options.config), outdated->what());
    common.json ? print_json({{"valid", true}, {"listen", config.listen}})
                : fmt::print("{} is valid.\n", printable(options.config));
    return 0;
  }
  log::set_default_level(config.log_level);
  if (outdated) log::warning(outdated->what());  // Only a caller with an authority minds.
  allow_many_descriptors();
  const sigset_t signals = hold_signals();
  std::mutex mutex;
  Failure fault;
  const auto node = node::Node::start(config, [&](const Failure& cause) {
    const std::lock_guard lock(mutex);
    if (!std::exchange(fault, cause)) kill(getpid(), SIGTERM);
  });
  LineWriter(STDOUT_FILENO).write(announcement(*node, config, common.json));

  int number = 0;
  sigwait(&signals, &number);
  std::unique_lock lock(mutex);
  const Failure cause =
      fault ? make_failure(Errc::device_lost, "the node exits, to be restarted, because {}",
                           fault->what())
            : make_failure(Errc::shutting_down,
                           "the node is stopping; connect again once it is back");
  const auto timeout = fault ? std::chrono::nanoseconds() : config.limits.drain_timeout;
  lock.unlock();
  cause->code() == Errc::device_lost
      ? log::error(cause->what())
      : log::info(fmt::format("draining for up to {:.3g} s", seconds(timeout)));

  std::atomic<bool> hurries{false};
  auto stopped = std::async(std::launch::async, [&] {
    return node->stop(cause, timeout, [&] { return hurries.load(); });
  });
  for (Time end = Clock::now() + timeout + last_wait;
       stopped.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready;) {
    if (is_told_to_hurry(signals) && !hurries.exchange(true))
      end = std::min(end, Clock::now() + last_wait);
    if (Clock::now() < end) continue;
    log::error("a kernel or a compile has not ended, so the node exits without it");
    log::flush();
    std::_Exit(1);
  }
  if (const std::uint64_t given_up = stopped.get(); given_up > 0)
    log::warning(
        fmt::format("{} operations had not settled when the time to drain was over", given_up));
  lock.lock();
  return fault ? 1 : 0;
}

}  // namespace peerlane::cli
