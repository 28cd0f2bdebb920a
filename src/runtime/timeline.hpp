#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "runtime/local_device.hpp"

namespace peerlane::runtime {

/// Records what becomes of a runtime's operations, while a trace runs. Thread-safe.
class Timeline {
 public:
  /// `name` is the runtime's.
  Timeline(scheduler::Scheduler& scheduler, const Devices& devices, std::string name);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  /// As `Runtime::start_trace`.
  std::string start(std::string_view path);
  /// The same, if PEERLANE_TRACE names a file.
  void start_if_asked();
  /// Returns why the file is not complete, which the log has said too.
  Failure stop();

 private:
  class Recording;

  scheduler::Scheduler& scheduler_;
  const Devices& devices_;
  const std::string name_;
  std::mutex mutex_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace peerlane::runtime
