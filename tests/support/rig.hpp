// The devices that the conformance suite is running on.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"

namespace test {

struct Rig {
  std::vector<std::string> devices;  ///< At least two.
  /// What the first two must get, where the rig knows.
  std::optional<pl::Route> route{};
  /// A kernel fault on a real GPU lasts until the process ends.
  bool survives_faults = true;
};

const Rig& rig();

/// Runs the test cases that the command line selects. Returns the exit status.
int run_on(const Rig& rig, int argc, char** argv);

/// The exit status when there is no GPU: a skip, or with PEERLANE_REQUIRE_GPU set a failure.
int without_gpu();

/// The ordinal of a GPU's primary context, which the application can share; else -1.
int shared_gpu(const pl::Device& device);

/// A runtime on the rig, and its first two devices.
struct Pair {
  explicit Pair(const pl::Limits& limits = {}) : rt({.devices = rig().devices, .limits = limits}) {}

  /// The options of a transfer on each route that leads from `a` to `b`.
  [[nodiscard]] std::vector<pl::TransferOptions> routes() const;

  pl::Runtime rt;
  pl::Device a = rt.device(0);
  pl::Device b = rt.device(1);
};

/// Says that a case does not apply here, and why.
void skip(const char* reason);

}  // namespace test
