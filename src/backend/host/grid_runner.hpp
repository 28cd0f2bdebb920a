#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "backend/host/abi.hpp"

namespace peerlane::backend::host {

/// Spreads the blocks of kernels over the processors. Thread-safe.
class GridRunner {
 public:
  explicit GridRunner(const char* thread_name) : thread_name_(thread_name) {}
  GridRunner(const GridRunner&) = delete;
  GridRunner& operator=(const GridRunner&) = delete;
  ~GridRunner();

  /// The threads that work on one grid.
  static unsigned width() noexcept;

  /// Runs the grid to its end. The calling thread takes part, so one kernel never waits for
  /// another. Returns null, or why it faulted.
  const char* run(const abi::Entry& entry, const Geometry& geometry,
                  std::span<const std::byte> arguments);

 private:
  struct Grid;

  void help();

  const char* thread_name_;
  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::list<Grid*> open_;
  std::vector<std::thread> helpers_;  ///< Started by the first grid of several blocks.
  bool stopping_ = false;
};

}  // namespace peerlane::backend::host
