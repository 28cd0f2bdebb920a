#pragma once

#include <functional>
#include <memory>

#include "api/handles.hpp"
#include "node/accounts.hpp"
#include "node/config.hpp"
#include "node/launch_throttle.hpp"
#include "node/peer_ids.hpp"
#include "node/request_metrics.hpp"
#include "node/spaces.hpp"
#include "runtime/local_service.hpp"

namespace peerlane::node {

/// What all of a node's clients share. Thread-safe.
struct NodeState {
  explicit NodeState(Config settings)
      : config(std::move(settings)),
        hosting(runtime::open_local(config.runtime)),
        runtime(detail::Handles::runtime(hosting)) {
    for (std::size_t i = 0; i < runtime.device_count(); ++i) devices.push_back(runtime.device(i));
  }

  const Config config;
  const std::shared_ptr<runtime::Hosting> hosting;
  Runtime runtime;
  std::vector<Device> devices;
  Accounts accounts{config};
  Spaces spaces{*hosting, config.limits.abandoned_message_bytes};
  PeerIds peer_ids;
  RequestMetrics metrics;
  LaunchThrottle floods;
  std::function<std::string()> status;  ///< As JSON.
};

}  // namespace peerlane::node
