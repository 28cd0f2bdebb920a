#pragma once

#include <peerlane/runtime.hpp>

#include <chrono>
#include <map>
#include <string>
#include <vector>

namespace peerlane::node {

/// The bounds that a node has beside its runtime's.
struct NodeLimits {
  std::uint64_t clients = 1024;
  std::uint64_t frame_bytes = std::uint64_t{64} << 20;
  std::uint64_t client_memory_bytes = ~std::uint64_t{0};
  std::uint64_t client_pending_operations = 250'000;
  std::uint64_t client_write_bytes = std::uint64_t{1} << 30;
  std::uint64_t client_kernels = 4096;
  std::uint64_t client_handles = 1'000'000;
  std::uint64_t client_view_pieces = std::uint64_t{1} << 24;
  std::uint64_t abandoned_message_bytes = std::uint64_t{1} << 30;
  std::chrono::nanoseconds client_timeout = std::chrono::minutes(1);
  std::chrono::nanoseconds drain_timeout = std::chrono::seconds(30);
};

/// As docs/node.md has it. Its paths are absolute.
struct Config {
  RuntimeOptions runtime{};  ///< Without `listen`. No devices means all GPUs.
  std::vector<std::string> listen{};
  std::map<std::string, std::string> peers{};
  std::string metrics{};  ///< As a TCP address, or empty.
  NodeLimits limits{};
  bool allow_host_kernels = false;
  const char* log_level = "info";
  std::vector<std::string> include_paths{};
};

/// Reads it and the files that it names, and opens no device or socket. Throws `invalid_argument`,
/// with the file, the place and the fix.
Config read_config(const std::string& path);

/// Its bytes. Throws `invalid_argument`, also if they are all white space.
std::string read_secret_file(const std::string& path);

}  // namespace peerlane::node
