#include "base/log.hpp"

#include <spdlog/details/log_msg.h>
#include <spdlog/pattern_formatter.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>

#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/line_writer.hpp"
#include "base/thread.hpp"

namespace peerlane::log {
namespace {

std::atomic<const char*> default_level{""};

/// A value that PEERLANE_LOG has had. None is ever freed, so a reader needs no lock.
struct Setting {
  std::string name;
  const Setting* older = nullptr;
};
std::atomic<const Setting*> newest{nullptr};
thread_local bool reads_environment = true;

std::string level_name() {
  note_setting();
  const Setting* const setting = newest;
  return setting != nullptr && !setting->name.empty() ? setting->name : default_level.load();
}

// No logger is kept, so nothing is left in spdlog's registry, which is the application's.
std::string line_of(spdlog::level::level_enum level, std::string_view message) {
  spdlog::memory_buf_t line;
  spdlog::pattern_formatter().format({"peerlane", level, {message.data(), message.size()}}, line);
  return {line.data(), line.size()};
}

std::string drop_notice(std::uint64_t lines) {
  return line_of(spdlog::level::warn,
                 fmt::format("{} lines were dropped, since standard error took none", lines));
}

/// One process's way to standard error. None is ever freed, so that it outlasts each runtime at
/// exit. A forked child leaves its parent's alone, with the lock and the lines that it may hold.
struct Output {
  const Output* parents = nullptr;
  Birthplace birthplace{};
  LineWriter writer{STDERR_FILENO, drop_notice};
};
std::atomic<const Output*> output{nullptr};

const LineWriter& writer() {
  const Output* known = output;
  if (known != nullptr && !known->birthplace.forked()) return known->writer;
  std::unique_ptr<const Output> made(new Output{known});
  if (!output.compare_exchange_strong(known, made.get())) return known->writer;
  if (known == nullptr) std::atexit(flush);
  return made.release()->writer;
}

void write(spdlog::level::level_enum level, std::string_view message, bool requested = false) {
  auto threshold = spdlog::level::warn;
  if (const std::string name = level_name(); !name.empty()) {
    if (const auto wanted = spdlog::level::from_str(name);
        wanted != spdlog::level::off || name == "off") {
      threshold = wanted;
    } else if (level >= spdlog::level::warn) {
      writer().write(
          line_of(spdlog::level::warn,
                  fmt::format("PEERLANE_LOG is {}; use info, warning, error or off", quote(name))));
    }
  }
  if (requested ? threshold != spdlog::level::off : level >= threshold)
    writer().write(line_of(level, message));
}

}  // namespace

void set_default_level(const char* name) noexcept { default_level = name; }

void note_setting() {
  if (!reads_environment) return;
  std::string name = environment("PEERLANE_LOG");
  const Setting* known = newest;
  if (known != nullptr ? known->name == name : name.empty()) return;
  auto* const setting = new Setting{std::move(name), known};
  while (!newest.compare_exchange_weak(setting->older, setting)) {
  }
}

void use_noted_setting() noexcept { reads_environment = false; }

void info(std::string_view message) { write(spdlog::level::info, message); }
void warning(std::string_view message) { write(spdlog::level::warn, message); }
void error(std::string_view message) { write(spdlog::level::err, message); }
void requested(std::string_view message) { write(spdlog::level::info, message, true); }
void plain(std::string_view line) { writer().write(fmt::format("{}\n", line)); }

void flush() { writer().flush(); }

}  // namespace peerlane::log
