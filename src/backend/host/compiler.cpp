#include "backend/host/compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "backend/host/dynamic_shared.hpp"
#include "backend/source_text.hpp"
#include "base/files.hpp"
#include "embedded/host_shim.hpp"

namespace peerlane::backend::host {
namespace {

constexpr std::string_view entry_file = "(entry)";

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> result;
  result.reserve(words.size() + 1);
  for (std::string& word : words) result.push_back(word.data());
  result.push_back(nullptr);
  return result;
}

/// Runs `command` to its end, with its output in `log`. False if it is known to have failed.
bool run(std::vector<std::string> command, const std::string& log) {
  std::vector<std::string> environment = {"LC_ALL=C"};  // The log is parsed.
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LC_ALL=")) environment.emplace_back(*entry);
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t child_ended;  // The compiler must be able to wait for its own children.
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  posix_spawnattr_setsigdefault(&attributes, &child_ended);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  const int error = posix_spawnp(&child, command[0].c_str(), &actions, &attributes,
                                 pointers(command).data(), pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    raise(Errc::unavailable,
          "host kernels need a C++ compiler, and {} cannot be run: {}; install g++, or name one in "
          "PEERLANE_HOST_CXX",
          quote(command[0]), std::generic_category().message(error));
  }
  int status = 0;  // Stays 0 if the application reaps children itself.
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

/// Puts the user's line under each error. The compiler cannot: the name it was given is no file's.
std::string with_lines(const std::string& log, const KernelSource& source) {
  std::vector<std::string> lines;
  std::istringstream text(source.source);
  for (std::string line; std::getline(text, line);) lines.push_back(line);

  const std::string prefix = file_name(source) + ":";
  std::string result;
  std::istringstream messages(log);
  for (std::string message; std::getline(messages, message);) {
    result += message + '\n';
    if (!message.starts_with(prefix) || message.find("error:") == std::string::npos) continue;
    std::size_t number = 0;
    std::from_chars(message.data() + prefix.size(), message.data() + message.size(), number);
    if (number >= 1 && number <= lines.size()) {
      result += fmt::format("{:5} | {}\n", number, lines[number - 1]);
    }
  }
  return result;
}

}  // namespace

Image compile(const KernelSource& source) {
  const ScratchDirectory scratch;
  const std::string input = scratch.path("kernel.cpp");
  const std::string output = scratch.path("kernel.so");
  const std::string log = scratch.path("log");
  write_file(input, fmt::format("#line 1 \"(peerlane)\"\n{}{}{}{}{}{}{}#line 1 \"{}\"\n"
                                "extern \"C\" [[gnu::visibility(\"default\")]] const "
                                "__peerlane::abi::Entry peerlane_entry = "
                                "__peerlane::Launcher<(&{})>::entry;\n",
                                embedded::abi, embedded::language, embedded::cooperation,
                                embedded::math, kinds_prelude, embedded::entry,
                                numbered_source(source, bind_dynamic_shared(source.source)),
                                entry_file, source.entry));

  const char* const chosen = std::getenv("PEERLANE_HOST_CXX");
  // Like NVRTC, it gets no standard headers. A frame may take half of a fiber's stack.
  const bool built = run({chosen != nullptr && *chosen != '\0' ? chosen : "c++",
                          "-std=c++20",
                          "-O2",
                          "-shared",
                          "-fPIC",
                          "-pipe",
                          "-nostdinc",
                          "-nodefaultlibs",
                          "-fvisibility=hidden",
                          "-fno-exceptions",
                          "-fno-rtti",
                          "-fno-threadsafe-statics",
                          "-fno-strict-aliasing",
                          "-fno-math-errno",
                          "-ffp-contract=off",
                          "-fsanitize=integer-divide-by-zero",
                          "-fno-diagnostics-show-caret",
                          "-Werror=frame-larger-than=131072",
                          "-Wl,-z,defs",
                          "-o",
                          output,
                          input,
                          "-lm",
                          "-lc",
                          "-lgcc"},
                         log);
  if (!built || access(output.c_str(), R_OK) != 0) {
    raise_compile_error(source, "host", with_lines(read_file(log), source), entry_file,
                        "fix the errors below, and mind that host devices run only the subset of "
                        "CUDA C++ in docs/kernels.md, without its headers");
  }
  return {.code = read_file(output), .symbol = "peerlane_entry", .kinds = {}};
}

}  // namespace peerlane::backend::host
