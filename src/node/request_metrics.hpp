#pragma once

#include <peerlane/error.hpp>
#include <peerlane/transfer.hpp>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/clock.hpp"

namespace peerlane::node {

/// What has become of the clients' requests. Thread-safe.
class RequestMetrics {
 public:
  /// Of the buckets of latency, in seconds. A last one takes the rest.
  static constexpr std::array bounds{1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3,
                                     0.01, 0.03, 0.1,  0.3,  1.0,  10.0};

  struct ByRoute {
    std::uint64_t bytes = 0;
    double seconds = 0;
    std::array<std::uint64_t, bounds.size() + 1> buckets{};
  };
  struct Counts {
    std::array<ByRoute, static_cast<std::size_t>(Route::ucx) + 1> routes{};
    std::array<std::uint64_t, static_cast<std::size_t>(Errc::shutting_down) + 1> failures{};
  };

  void count(const Report& report) {
    const std::lock_guard lock(mutex_);
    ByRoute& route = counts_.routes.at(static_cast<std::size_t>(report.route));
    route.bytes += report.bytes;
    route.seconds += seconds(report.time);
    ++route.buckets[static_cast<std::size_t>(
        std::lower_bound(bounds.begin(), bounds.end(), seconds(report.time)) - bounds.begin())];
  }

  void count(Errc code) {
    const std::lock_guard lock(mutex_);
    ++counts_.failures.at(static_cast<std::size_t>(code));
  }

  Counts counts() {
    const std::lock_guard lock(mutex_);
    return counts_;
  }

 private:
  std::mutex mutex_;
  Counts counts_;
};

}  // namespace peerlane::node
