#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/failure.hpp"
#include "node/config.hpp"

namespace peerlane::node {

/// A runtime that serves clients. Thread-safe.
class Node {
 public:
  /// Opens its devices, and listens. After a kernel's fault it calls `on_fault`, which must not
  /// call `stop` on that thread.
  static std::unique_ptr<Node> start(Config config,
                                     std::function<void(const Failure&)> on_fault = {});

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  /// Stops, with no time to drain.
  virtual ~Node() = default;

  /// With their real ports.
  [[nodiscard]] virtual std::vector<std::string> addresses() const = 0;
  /// Empty without one.
  [[nodiscard]] virtual std::string metrics_address() const = 0;

  /// Fails new work with `cause`, but for halves whose partner waits, and lets the rest settle for
  /// `timeout` or until `hurry()`. Then it closes its runtime, which waits for running kernels,
  /// and sends its clients away. Returns how many operations it had to give up.
  virtual std::uint64_t stop(const Failure& cause, std::chrono::nanoseconds timeout,
                             const std::function<bool()>& hurry = {}) = 0;
};

}  // namespace peerlane::node
