#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>

#include "base/clock.hpp"

namespace peerlane::cli {

/// A line on a terminal's standard error that says, each second, how far a long run has come.
class Progress {
 public:
  explicit Progress(std::string name) : name_(std::move(name)) {
    if (isatty(STDERR_FILENO) != 0)
      thread_ = std::jthread([this](const std::stop_token& stop) { tick(stop); });
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    thread_ = {};
    erase();
  }

  /// Takes the line away while `print` runs.
  template <class Print>
  void count_row(Print print) {
    const std::lock_guard lock(mutex_);
    ++rows_;
    erase();
    print();
  }

 private:
  void erase() {
    if (std::exchange(shown_, false)) std::fputs("\r\x1b[K", stderr);
  }

  void tick(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    std::condition_variable_any never_signalled;
    for (const Time start = Clock::now(); !never_signalled.wait_for(
             lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); });) {
      fmt::print(stderr, "\r{}: {} rows in {:.0f} s", name_, rows_, seconds(Clock::now() - start));
      shown_ = true;
    }
  }

  std::string name_;
  std::mutex mutex_;
  unsigned rows_ = 0;
  bool shown_ = false;
  std::jthread thread_;
};

}  // namespace peerlane::cli
