#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace peerlane {

/// Writes lines to a descriptor whose reader may stop reading, and leaves its flags alone.
/// Thread-safe. A forked child must make its own.
///
/// The writing is done by a thread that lives only while there are lines. Up to 1 MiB of them wait;
/// past that, lines are dropped until those have been written.
class LineWriter {
 public:
  /// Makes the line that says how many were dropped.
  using DropNotice = std::function<std::string(std::uint64_t)>;

  explicit LineWriter(int descriptor, DropNotice notice = {});

  /// Returns once the line is written; at once if the descriptor is full; and else after a second.
  void write(std::string line) const;
  /// Waits for the lines that are left, for a second at most.
  void flush() const;

 private:
  struct Queue;

  std::shared_ptr<Queue> queue_;
};

}  // namespace peerlane
