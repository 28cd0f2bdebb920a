#include "base/thread.hpp"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <csignal>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"

namespace peerlane {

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
    thread = std::thread([label = name.substr(0, 15), run = std::move(body)] {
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

unsigned usable_cores() noexcept {
  static const unsigned cores = [] {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) != 0) return std::thread::hardware_concurrency();
    return static_cast<unsigned>(CPU_COUNT(&set));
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
