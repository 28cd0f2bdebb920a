#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/completion.hpp"
#include "transfer/account.hpp"

namespace peerlane::runtime {

/// One of several users of a runtime, with queue limits of its own. It hears of each of its
/// operations without holding a future, which would cost each a fence.
///
/// It makes all its calls on one thread, and outlives them until `Hosting::dismiss`.
class Tenant {
 public:
  /// Whose the calling thread's operations are, or null.
  static constinit inline thread_local Tenant* current = nullptr;

  Tenant(std::uint64_t operations, std::uint64_t write_bytes)
      : most_operations(operations), most_write_bytes(write_bytes) {}

  /// Under the scheduler's lock. It may retain the operation.
  virtual void settled(detail::Completion& operation, std::uint64_t its_tag) = 0;

  const std::uint64_t most_operations;
  const std::uint64_t most_write_bytes;
  // Set before its first operation.
  std::uint64_t number = 0;  ///< As `Pending::client`.
  std::uint64_t space = 0;   ///< Of its ids; 0 is the runtime's own.
  /// What its failed turns and its messages count against.
  std::shared_ptr<transfer::Account> account = std::make_shared<transfer::Account>();
  /// What its next operation gets.
  std::uint64_t tag = 0;
  /// While set, a drain lets its operations in: they are the rest of a request that came before.
  bool outlasts_drain = false;
  std::atomic<std::uint64_t> entered{0};

  // The scheduler's.
  std::uint64_t unsettled = 0;
  std::uint64_t running = 0;  ///< Of those, the ones that need nobody to go on.
  std::uint64_t taken_bytes = 0;

 protected:
  ~Tenant() = default;
};

}  // namespace peerlane::runtime
