#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>
#include <string>

#include "base/environment.hpp"
#include "base/failure.hpp"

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

// A logger for each message: they are rare, and so nothing is left in spdlog's registry, which is
// the application's, nothing dies before a runtime at exit, and no lock is inherited by a fork.
void write(spdlog::level::level_enum level, std::string_view message, bool requested = false) {
  spdlog::logger logger("peerlane", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger.set_level(spdlog::level::warn);
  if (const std::string name = level_name(); !name.empty()) {
    if (const auto wanted = spdlog::level::from_str(name);
        wanted != spdlog::level::off || name == "off") {
      logger.set_level(wanted);
    } else if (level >= spdlog::level::warn) {
      logger.warn("PEERLANE_LOG is {}; use info, warning, error or off", quote(name));
    }
  }
  if (requested && logger.level() != spdlog::level::off) logger.set_level(level);
  logger.log(level, spdlog::string_view_t(message.data(), message.size()));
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

}  // namespace peerlane::log
