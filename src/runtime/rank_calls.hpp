#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/completion.hpp"
#include "transfer/peer/watchers.hpp"

namespace peerlane::transfer {
class Peers;
}

namespace peerlane::runtime {

class CapturedGraphs;
class Transfers;

/// Whether it is part of a CUDA graph, and so has no outcome of its own.
bool is_captured(const detail::Completion& operation) noexcept;

struct IdRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// As `transfer::Batch`.
struct WantedBatch {
  std::string peer;
  std::vector<std::uint64_t> ids;
  std::string shape;
  std::optional<std::uint64_t> send_as;  ///< Of sends: the id of their one transfer.
};

/// What the groups of a job need of the runtime that they share, beyond its public calls. Each
/// group has a range of ids. Thread-safe.
class RankCalls {
 public:
  RankCalls(transfer::Peers& peers, Transfers& transfers, CapturedGraphs& graphs)
      : peers_(peers), transfers_(transfers), graphs_(graphs) {}

  // As `Peers` has them.
  void expect_ranks();
  std::string listen(const std::string& address);
  void trust(const std::string& peer, const std::string& secret);
  std::vector<std::string> senders(bool is_message, std::uint64_t id);

  /// As `Watchers::set`. Only ranks are watched.
  void watch(bool is_message, std::uint64_t id, transfer::Watchers::Callback callback);
  /// As `transfer::negotiate`. Returns the id of each that is agreed.
  std::vector<std::optional<std::uint64_t>> negotiate(const std::vector<WantedBatch>& batches,
                                                      std::chrono::nanoseconds patience,
                                                      std::chrono::nanoseconds timeout);
  /// A half or a message times out after `span` from now, unless it does sooner. For a
  /// captured half, that counts from when each replay begins to wait.
  void expire_in(detail::Completion& half, std::chrono::nanoseconds span);
  /// As `Hosting::abandon`, for the halves and messages of those ids with `peer`, or with any if
  /// that is empty. With `even_paired`, those that it has failed have settled when it returns.
  /// With neither, no replay of their graphs may be queued, and a later one is a fault of the GPU.
  void abandon(IdRange ids, std::string_view peer, const Failure& cause, bool even_paired);

 private:
  transfer::Peers& peers_;
  Transfers& transfers_;
  CapturedGraphs& graphs_;
};

}  // namespace peerlane::runtime
