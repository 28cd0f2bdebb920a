#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

namespace peerlane {

/// Which half of a transfer an operation is, if any.
enum class Side { none, send, receive };

/// One unfinished operation. The texts are for people, and their wording may change.
struct Pending {
  std::string operation{};
  std::size_t device = 0;
  Side side = Side::none;
  /// Of a `send` or `receive`; otherwise 0.
  std::uint64_t id = 0;
  /// Empty for this runtime.
  std::string peer{};
  std::chrono::nanoseconds age{};
  std::string waits_for{};
  /// What it moves or fills; 0 for a launch.
  std::uint64_t bytes = 0;
  /// On a node, the number of the client that posted it; otherwise 0.
  std::uint64_t client = 0;
};

/// A runtime's counters. Each half of a transfer is one operation; its bytes count once.
struct Stats {
  std::uint64_t pending = 0;
  std::uint64_t succeeded = 0;
  std::uint64_t failed = 0;
  /// This runtime's halves that failed unpaired and still keep their turn.
  std::uint64_t failed_turns = 0;
  std::uint64_t direct_bytes = 0;
  std::uint64_t staged_bytes = 0;
  /// Over the pools of all devices.
  std::uint64_t bytes_in_use = 0;
  std::uint64_t bytes_reserved = 0;
  /// Runs of a compiler, and images that the disk cache had; the library's own kernels included.
  std::uint64_t compiles = 0;
  std::uint64_t cache_hits = 0;
  /// Tables of views that were sent to a GPU.
  std::uint64_t view_uploads = 0;
  /// Sent to peers and received from them on this route, as are `ipc_bytes` and `ucx_bytes`.
  std::uint64_t tcp_bytes = 0;
  std::uint64_t connected_peers = 0;
  std::uint64_t ipc_bytes = 0;
  std::uint64_t ucx_bytes = 0;
  /// Slabs of peers' memory that are mapped now.
  std::uint64_t ipc_mappings = 0;
};

}  // namespace peerlane
