#include "backend/host/subprocess.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <optional>
#include <system_error>

#include "base/descriptor.hpp"
#include "base/failure.hpp"

namespace peerlane::backend::host {
namespace {

struct Spawn {
  std::vector<std::string> command;
  std::vector<std::string> variables{};
  int input = -1;  ///< A descriptor, or none.
  const char* output = "/dev/null";
  std::optional<pid_t> group{};  ///< The process group to join; 0 for one of its own.
};

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> result;
  result.reserve(words.size() + 1);
  for (std::string& word : words) result.push_back(word.data());
  result.push_back(nullptr);
  return result;
}

pid_t start(Spawn spawn) {
  const std::vector<char*> words = pointers(spawn.command);
  const std::vector<char*> variables = pointers(spawn.variables);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  spawn.input >= 0 ? posix_spawn_file_actions_adddup2(&actions, spawn.input, 0)
                   : posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, spawn.output, O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t child_ended;  // It must be able to wait for its own children.
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  posix_spawnattr_setsigdefault(&attributes, &child_ended);
  posix_spawnattr_setpgroup(&attributes, spawn.group.value_or(0));
  posix_spawnattr_setflags(&attributes, spawn.group ? POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP
                                                    : POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  const int error =
      posix_spawnp(&child, words[0], &actions, &attributes, words.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category());
  return child;
}

int await_exit(pid_t child) {
  int status = 0;  // Stays 0 if the application reaps children itself.
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

/// A shell that leads a process group, and kills it once this process's end of a pipe closes.
/// PR_SET_PDEATHSIG would reach only a compiler's driver, and not the programs that do its work.
class Watchdog {
 public:
  explicit Watchdog(const ScratchDirectory& scratch) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
    const Descriptor watched(ends[0]);
    lifeline_ = Descriptor(ends[1]);
    attempt([&] {  // Without it, the command still runs.
      group_ = start({.command = {"/bin/sh", "-c", R"(read -r _; rm -rf -- "$1"; kill -KILL -$$)",
                                  "peerlane-watchdog", scratch.path("")},
                      .input = watched.get(),
                      .group = 0});
    });
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    if (group_ && kill(*group_, SIGKILL) == 0) await_exit(*group_);
  }

  [[nodiscard]] std::optional<pid_t> group() const noexcept { return group_; }

 private:
  Descriptor lifeline_;
  std::optional<pid_t> group_;
};

}  // namespace

bool run_subprocess(std::vector<std::string> command, std::vector<std::string> variables,
                    const std::string& log, const ScratchDirectory& scratch) {
  const Watchdog watchdog(scratch);
  return await_exit(start({.command = std::move(command),
                           .variables = std::move(variables),
                           .output = log.c_str(),
                           .group = watchdog.group()})) == 0;
}

}  // namespace peerlane::backend::host
