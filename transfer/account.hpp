#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace peerlane::transfer {

/// What one user of a runtime, or one peer, has left waiting. Limits apply to each account by
/// itself, so that nobody is refused for what another has left. Whatever is counted here holds the
/// account, which may so outlive its user. Thread-safe.
struct Account : std::enable_shared_from_this<Account> {
  std::atomic<std::uint64_t> turn_records{0};  ///< For `limits.failed_turns`.
  std::atomic<std::uint64_t> messages{0};
  std::atomic<std::uint64_t> message_bytes{0};
};

}  // namespace peerlane::transfer
