// Several clients of one node.
#pragma once

#include "tests/support/rig.hpp"

namespace test {

inline pl::node::Config config_with(const pl::node::NodeLimits& limits = {}) {
  return {.runtime = {.devices = rig().devices}, .limits = limits, .allow_host_kernels = true};
}

inline pl::Runtime connect(const LocalNode& node, const std::string& name,
                           const std::string& space = "") {
  return pl::connect(node.url(), {.timeout = 3 * test_timeout, .name = name, .space = space});
}

inline std::string next_message(const pl::Runtime& rt, std::uint64_t id) {
  const pl::Bytes bytes = rt.receive_message(id, {.timeout = test_timeout}).get();
  return {bytes.as<char>().begin(), bytes.as<char>().end()};
}

inline pl::Future<void> send_text(const pl::Runtime& rt, std::uint64_t id, std::string_view text) {
  return rt.send_message(id, std::as_bytes(std::span(text)));
}

struct TwoClients {
  explicit TwoClients(const pl::node::NodeLimits& limits = {}) : node(config_with(limits)) {}

  LocalNode node;
  pl::Runtime one = connect(node, "", "shared");
  pl::Runtime two = connect(node, "", "shared");
  pl::Device a = one.device(0);
  pl::Device b = two.device(1);
};

}  // namespace test
