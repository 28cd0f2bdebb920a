#include "backend/host/compiler.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <sstream>
#include <system_error>

#include "backend/host/dynamic_shared.hpp"
#include "backend/host/subprocess.hpp"
#include "backend/source_text.hpp"
#include "base/checksum.hpp"
#include "base/environment.hpp"
#include "base/files.hpp"
#include "embedded/host_shim.hpp"

namespace peerlane::backend::host {
namespace {

constexpr std::string_view entry_file = "(entry)";

std::vector<std::string> compiler_environment() {
  std::vector<std::string> variables = {"LC_ALL=C"};  // The log is parsed.
  for (char** entry = environ; *entry != nullptr; ++entry) {
    // Headers found through the environment would escape the cache's key.
    const std::string_view name =
        std::string_view(*entry).substr(0, std::string_view(*entry).find('='));
    if (name != "LC_ALL" && name != "CPATH" && name != "CPLUS_INCLUDE_PATH")
      variables.emplace_back(*entry);
  }
  return variables;
}

/// False if it is known to have failed.
bool run_compiler(const std::vector<std::string>& command, const ScratchDirectory& scratch,
                  const std::string& log) {
  try {
    return run_subprocess(command, compiler_environment(), log, scratch);
  } catch (const std::system_error& error) {
    raise(Errc::unavailable,
          "host kernels need a C++ compiler, and {} cannot be run: {}; install g++, or name one in "
          "PEERLANE_HOST_CXX",
          quote(command[0]), error.code().message());
  }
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

const std::string& shim() {
  static const std::string text =
      fmt::format("#line 1 \"(peerlane)\"\n{}{}{}{}{}{}", embedded::abi, embedded::language,
                  embedded::cooperation, embedded::math, prelude, embedded::entry);
  return text;
}

/// Like NVRTC, it gets no standard headers. A frame may take half of a fiber's stack. The loader
/// would make one variable of a unique symbol in all the modules that export it.
std::vector<std::string> command_for(const KernelSource& source) {
  std::vector<std::string> command = {environment("PEERLANE_HOST_CXX", "c++"),
                                      "-std=c++20",
                                      "-O2",
                                      "-shared",
                                      "-fPIC",
                                      "-pipe",
                                      "-nostdinc",
                                      "-nodefaultlibs",
                                      "-fvisibility=hidden",
                                      "-fno-gnu-unique",
                                      "-fno-exceptions",
                                      "-fno-rtti",
                                      "-fno-threadsafe-statics",
                                      "-fno-strict-aliasing",
                                      "-fno-math-errno",
                                      "-ffp-contract=off",
                                      "-fsanitize=integer-divide-by-zero",
                                      "-fno-diagnostics-show-caret",
                                      "-Werror=frame-larger-than=131072",
                                      "-Wl,-z,defs"};
  if (source.line_info) command.emplace_back("-g1");
  for (const std::string& path : source.include_paths)
    command.push_back("-I" + std::filesystem::absolute(path).string());
  return command;
}

}  // namespace

std::string recipe(const KernelSource& source) {
  const std::vector<std::string> command = command_for(source);
  std::string program = command[0];
  for (const std::string& directory : path_list("PATH")) {
    const std::string candidate = fmt::format("{}/{}", directory, program);
    if (program.find('/') == std::string::npos && access(candidate.c_str(), X_OK) == 0)
      program = candidate;
  }
  static const std::uint64_t shim_version = checksum(shim());
  return fmt::format("{}\nshim {:016x}\n{}\n", file_identity(program), shim_version,
                     fmt::join(command, " "));
}

Image compile(const Unit& unit) {
  const KernelSource& source = unit.source;
  const ScratchDirectory scratch;
  const std::string input = scratch.path("kernel.cpp");
  const std::string output = scratch.path("kernel.so");
  const std::string log = scratch.path("log");
  const std::filesystem::path headers = scratch.path("headers");
  for (const auto& [name, text] : source.headers) {
    std::filesystem::create_directories((headers / name).parent_path());
    write_file(headers / name, bind_dynamic_shared(text));
  }

  Image image;
  std::string text =
      fmt::format("{}{}#line 1 \"{}\"\n", shim(),
                  numbered_source(unit, bind_dynamic_shared(source.source)), entry_file);
  for (const std::string& entry : unit.entries) {
    image.entries.push_back({fmt::format("peerlane_entry_{}", image.entries.size())});
    text += fmt::format(
        "extern \"C\" [[gnu::visibility(\"default\")]] const __peerlane::abi::Entry {} = "
        "__peerlane::Launcher<({})>::entry;\n",
        image.entries.back().symbol, address_expression(entry));
  }
  write_file(input, text);

  std::vector<std::string> command = command_for(source);
  command.insert(command.begin() + 1, "-I" + headers.string());
  command.insert(command.end(), {"-o", output, input, "-lm", "-lc", "-lgcc"});
  if (!run_compiler(command, scratch, log) || access(output.c_str(), R_OK) != 0) {
    raise_compile_error(unit, "host", with_lines(read_file(log), source), entry_file,
                        "fix the errors below, and mind that host devices run only the subset of "
                        "CUDA C++ in docs/kernels.md, without its headers");
  }
  image.code = read_file(output);
  return image;
}

}  // namespace peerlane::backend::host
