#include "tools/cli/second_process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "base/failure.hpp"

namespace peerlane::cli {

SecondProcess::SecondProcess(std::vector<std::string> arguments, const std::string& secret) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> words{program.data()};
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  std::string setting = "PEERLANE_SECRET=" + secret;
  std::vector<char*> variables{setting.data()};  // The first of a name counts.
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);

  pid_ = fork();
  if (pid_ < 0)
    raise(Errc::resource_limit, "the second process cannot be started; end some others");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
  execve(program.c_str(), words.data(), variables.data());
  _exit(127);
}

SecondProcess::~SecondProcess() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace peerlane::cli
