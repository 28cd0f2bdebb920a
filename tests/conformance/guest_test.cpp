// Promise 8: a good guest.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <thread>

#include "base/files.hpp"
#include "tests/support/rig.hpp"

namespace {

using namespace test;

/// The `status` files of the library's threads.
std::vector<std::string> own_threads() {
  std::vector<std::string> found;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    try {
      std::string status = pl::read_file(task.path() / "status");
      if (status.starts_with("Name:\tpl-")) found.push_back(std::move(status));
    } catch (const pl::Error&) {  // It has just ended.
    }
  }
  return found;
}

void do_some_work(const Pair& pair) {
  const pl::Buffer x = pair.a.allocate(mib);
  pair.a.launch(compile(pair.a, "number"), {.grid = 4}, pl::out(x), 1U, mib / 4);
  for (const pl::TransferOptions& options : pair.routes())
    pair.rt.copy(x, pair.b.allocate(mib), options).get();
}

TEST_CASE("an idle runtime's threads sleep, and close joins them") {
  Pair pair;
  do_some_work(pair);
  pair.b.receive(1, pair.b.allocate(4));
  // The files count context switches, so they stay the same only if no thread wakes.
  CHECK(eventually([] {
    const auto switches = [] {
      std::string all;
      for (const std::string& status : own_threads()) {
        all += status.substr(status.find("State:"), 8) +
               status.substr(std::min(status.size(), status.find("voluntary")));
      }
      return all;
    };
    const std::string before = switches();
    usleep(100'000);
    return !before.empty() && before.find("State:\tR") == std::string::npos && before == switches();
  }));
  pair.rt.close();
  pair.node.reset();
  CHECK(eventually([] { return own_threads().empty(); }));
}

TEST_CASE_FIXTURE(Pair, "idle memory goes back while a kernel runs, and holds up no other work") {
  Latch latch(a);
  const pl::Buffer x = upload(a, noise(64, 1));
  const pl::Future<void> running = latch.stall(a.allocate(4));
  (void)a.allocate(64 * mib);
  (void)a.allocate(1000, {.persistent = true});
  CHECK(eventually([&] {
    std::this_thread::sleep_for(a_while);
    return a.memory_usage().device.reserved_bytes == 2 * mib;
  }));
  CHECK(a.allocate(64 * mib).size() == 64 * mib);
  CHECK(holds(x, noise(64, 1)));
  CHECK_FALSE(running.wait_for(0s));
}

TEST_CASE("signal handlers and the stack limit are left alone") {
  const auto snapshot = [] {
    std::vector<std::uintptr_t> state;
    for (int signal = 1; signal < 32; ++signal) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      state.push_back(reinterpret_cast<std::uintptr_t>(action.sa_handler));
    }
    rlimit stack{};
    getrlimit(RLIMIT_STACK, &stack);
    state.push_back(stack.rlim_cur);
    return state;
  };
  const auto before = snapshot();
  const Pair pair;
  do_some_work(pair);
  CHECK(snapshot() == before);
}

TEST_CASE("after a fork, the child's calls throw and its destructors do nothing") {
  std::optional<Pair> pair(std::in_place);
  pl::Buffer x = upload(pair->a, noise(64, 1));
  pl::Kernel kernel = compile(pair->a, "add");
  pl::Bytes bytes = pair->a.read(x).get();
  pl::Transfer sent = pair->a.send(1, x);
  const auto node = pair->node;  // It is not the child's to end.

  const pid_t child = fork();
  if (child == 0) {
    const auto refused = [](const std::function<void()>& call) {
      return mismatch(call, pl::Errc::unavailable, {"fork"});
    };
    const std::string problems = refused([&] { (void)pair->a.allocate(1); }) +
                                 refused([&] { pair->a.read(x); }) + refused([&] { sent.get(); }) +
                                 refused([&] { pair->a.sync(); }) +
                                 refused([&] { pair->rt.close(); });
    x = {};
    kernel = {};
    bytes = {};
    sent = {};
    pair.reset();
    _exit(problems.empty() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  const pl::Buffer y = pair->b.allocate(64);
  pair->b.receive(1, y);
  CHECK(holds(y, noise(64, 1)));
}

}  // namespace
