#include "base/thread.hpp"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <csignal>
#include <optional>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"

namespace peerlane {
namespace {

/// Of a confined thread: the processors that it had before.
thread_local std::optional<cpu_set_t> unconfined;

std::optional<cpu_set_t> current_cpus() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? std::optional(set) : std::nullopt;
}

std::optional<cpu_set_t> given_cpus() { return unconfined ? unconfined : current_cpus(); }

cpu_set_t common_cpus(const cpu_set_t& given, std::span<const unsigned> cpus) {
  cpu_set_t common{};
  for (const unsigned cpu : cpus) {
    if (CPU_ISSET(cpu, &given)) CPU_SET(cpu, &common);
  }
  return common;
}

}  // namespace

std::thread start_thread(const std::string& name, std::function<void()> body) {
  log::note_setting();
  // The new thread inherits the mask, so there is no moment at which it could take a signal.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) {
    sigdelset(&blocked, fault);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  std::thread thread;
  const Failure failure = attempt([&] {
    thread = std::thread([label = name.substr(0, 15), run = std::move(body), cpus = unconfined] {
      if (cpus) sched_setaffinity(0, sizeof *cpus, &*cpus);
      pthread_setname_np(pthread_self(), label.c_str());
      log::use_noted_setting();
      run();
    });
  });
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (failure) {
    raise(Errc::resource_limit, "cannot start the thread {}: {}; raise `ulimit -u`", name,
          failure->what());
  }
  return thread;
}

void confine_thread(std::span<const unsigned> cpus, unsigned min_share) noexcept {
  const auto given = cpus.empty() ? std::nullopt : given_cpus();
  if (!given) return;
  const cpu_set_t near = common_cpus(*given, cpus);
  if (CPU_EQUAL(&near, &*given) ||
      CPU_COUNT(&near) * static_cast<int>(min_share) < CPU_COUNT(&*given))
    return;
  if (sched_setaffinity(0, sizeof near, &near) == 0) unconfined = given;
}

void run_on_cpus(std::span<const unsigned> cpus, const std::function<void()>& work) {
  const auto current = cpus.empty() ? std::nullopt : current_cpus();
  if (!current) return work();
  const cpu_set_t near = common_cpus(unconfined.value_or(*current), cpus);
  if (CPU_COUNT(&near) == 0 || CPU_EQUAL(&near, &*current)) return work();

  Failure failure;
  std::thread thread;
  attempt([&] {
    thread = start_thread("pl-numa", [&] {
      sched_setaffinity(0, sizeof near, &near);
      failure = attempt(work);
    });
  });
  thread.joinable() ? thread.join() : work();
  if (failure) raise(failure);
}

unsigned usable_cores() noexcept {
  static const unsigned cores = [] {
    const auto set = given_cpus();
    return set ? static_cast<unsigned>(CPU_COUNT(&*set)) : std::thread::hardware_concurrency();
  }();
  return cores > 0 ? cores : 1;
}

Birthplace::Birthplace() : generation_(forks.load(std::memory_order_relaxed)) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

void abandon(std::shared_ptr<const void> object) noexcept {
  // A reference built in place, whose destructor never runs.
  alignas(decltype(object)) std::array<std::byte, sizeof object> place{};
  new (place.data()) std::shared_ptr<const void>(std::move(object));
}

}  // namespace peerlane
