#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "base/completion.hpp"
#include "transfer/account.hpp"

namespace peerlane::scheduler {

/// All that counts against a tenant, and may outlast it. Thread-safe.
struct TenantAccount : transfer::Account {
  explicit TenantAccount(std::string owner = {}) : name(std::move(owner)) {}

  const std::string name;
  std::atomic<std::uint64_t> kept_buffers{0};
  std::atomic<std::uint64_t> memory_bytes{0};
};

/// One of several users of a runtime, with queue limits of its own. It hears of each of its
/// operations without holding a future, which would cost each a fence.
///
/// It makes all its calls on one thread, and outlives them until `Hosting::dismiss`.
class Tenant {
 public:
  Tenant(std::uint64_t operations, std::uint64_t write_bytes)
      : max_operations(operations), max_write_bytes(write_bytes) {}

  /// Under the scheduler's lock. It may retain the operation.
  virtual void settled(detail::Completion& operation, std::uint64_t its_tag) = 0;

  const std::uint64_t max_operations;
  const std::uint64_t max_write_bytes;
  // Set before its first operation.
  std::uint64_t number = 0;  ///< As `Pending::client`.
  std::uint64_t space = 0;   ///< Of its ids; 0 is the runtime's own.
  std::shared_ptr<TenantAccount> account = std::make_shared<TenantAccount>();
  /// What its next operation gets.
  std::uint64_t tag = 0;
  /// In its place, for the members of a group.
  std::uint64_t member_tag = 0;
  std::atomic<std::uint64_t> entered{0};

  // The scheduler's.
  std::uint64_t unsettled = 0;
  std::uint64_t running = 0;  ///< Of those, the ones that need nobody to go on.
  std::uint64_t taken_bytes = 0;

 protected:
  ~Tenant() = default;
};

}  // namespace peerlane::scheduler
