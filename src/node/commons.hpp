#pragma once

#include <functional>
#include <memory>

#include "api/handles.hpp"
#include "node/config.hpp"
#include "node/id_users.hpp"
#include "node/tally.hpp"
#include "node/turnstile.hpp"
#include "runtime/local_service.hpp"

namespace peerlane::node {

/// What all of a node's clients share. Thread-safe.
struct Commons {
  explicit Commons(Config settings)
      : config(std::move(settings)),
        hosting(runtime::open_local(config.runtime)),
        runtime(detail::Handles::runtime(hosting)),
        ids(1 << 16, [this](std::uint64_t id) {
          attempt([&] { runtime.forget(id); });  // The runtime may have closed.
        }) {
    for (std::size_t i = 0; i < runtime.device_count(); ++i) devices.push_back(runtime.device(i));
  }

  const Config config;
  const std::shared_ptr<runtime::Hosting> hosting;
  Runtime runtime;
  std::vector<Device> devices;
  IdUsers ids;
  Tally tally;
  Turnstile floods;
  std::function<std::string()> status;  ///< As JSON.
};

}  // namespace peerlane::node
