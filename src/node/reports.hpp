// What a node tells its operator.
#pragma once

#include <string>
#include <vector>

#include "node/session.hpp"

namespace peerlane::node {

struct Snapshot {
  std::vector<std::string> addresses;
  Failure stopping;  ///< Why, if it is.
  std::vector<ClientState> clients;
};

/// In Prometheus's text format.
std::string metrics_text(NodeState& node, const Snapshot& snapshot);
std::string status_json(NodeState& node, const Snapshot& snapshot);

}  // namespace peerlane::node
