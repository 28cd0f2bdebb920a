#pragma once

#include <optional>
#include <string>

#include "base/files.hpp"
#include "tools/cli/second_process.hpp"

namespace peerlane::cli {

/// A node of one device in a second process, for as long as this lives.
class OwnNode {
 public:
  /// Returns once it serves.
  explicit OwnNode(const std::string& device);

  [[nodiscard]] std::string url() const { return "unix:" + folder_.path("node.sock"); }

 private:
  ScratchDirectory folder_;
  std::optional<SecondProcess> process_;
};

}  // namespace peerlane::cli
