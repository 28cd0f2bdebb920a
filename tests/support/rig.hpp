// The devices that the conformance suite is running on.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.hpp"
#include "node/node.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/kernels.hpp"
#include "tests/support/runner.hpp"

namespace test {

struct Rig {
  std::vector<std::string> devices;  ///< At least two.
  /// What the first two must get, where the rig knows.
  std::optional<pl::Route> route{};
  /// A kernel fault on a real GPU lasts until the process ends.
  bool survives_faults = true;
  /// Whether a `Pair` is the client of a node, which this process runs for it.
  bool through_node = false;
};

const Rig& rig();

/// As `run_cases`, on that rig.
int run_on(const Rig& rig, int argc, char** argv);

/// The exit status when there is no GPU: a skip, or with PEERLANE_REQUIRE_GPU set a failure.
int without_gpu();

/// The ordinal of a GPU's primary context, which the application can share; else -1.
int shared_gpu(const pl::Device& device);

/// A node in this process, on a Unix socket of its own.
class LocalNode {
 public:
  /// `config` needs no `listen`.
  explicit LocalNode(pl::node::Config config);

  [[nodiscard]] std::string url() const { return "unix:" + folder_.path("node.sock"); }
  [[nodiscard]] pl::Runtime connect() const {
    return pl::connect(url(), {.timeout = 3 * test_timeout});
  }
  pl::node::Node* operator->() const { return node_.get(); }

 private:
  pl::ScratchDirectory folder_;
  std::unique_ptr<pl::node::Node> node_;
};

/// A runtime on the rig, and its first two devices.
struct Pair {
  explicit Pair(const pl::Limits& limits = {});

  /// The options of a transfer on each route that leads from `a` to `b`.
  [[nodiscard]] std::vector<pl::TransferOptions> routes() const;

  std::shared_ptr<LocalNode> node;  ///< If it is a client.
  pl::Runtime rt;
  pl::Device a = rt.device(0);
  pl::Device b = rt.device(1);
};

/// Says so, if the rig is a node and the case needs a call that only an embedded runtime has.
bool lacks(const char* call);

}  // namespace test
