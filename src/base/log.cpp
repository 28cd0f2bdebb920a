#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "base/failure.hpp"

namespace peerlane::log {
namespace {

// A logger for each message: they are rare, and so nothing is left in spdlog's registry, which is
// the application's, nothing dies before a runtime at exit, and no lock is inherited by a fork.
void write(spdlog::level::level_enum level, std::string_view message) {
  spdlog::logger logger("peerlane", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger.set_level(spdlog::level::warn);
  if (const char* setting = std::getenv("PEERLANE_LOG"); setting != nullptr && *setting != '\0') {
    const std::string name = setting;
    if (const auto wanted = spdlog::level::from_str(name);
        wanted != spdlog::level::off || name == "off") {
      logger.set_level(wanted);
    } else if (level >= spdlog::level::warn) {
      logger.warn("PEERLANE_LOG is {}; use info, warning, error or off", quote(name));
    }
  }
  logger.log(level, spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace

void info(std::string_view message) { write(spdlog::level::info, message); }
void warning(std::string_view message) { write(spdlog::level::warn, message); }
void error(std::string_view message) { write(spdlog::level::err, message); }

}  // namespace peerlane::log
