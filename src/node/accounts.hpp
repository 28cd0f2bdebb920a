#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "node/config.hpp"
#include "scheduler/tenant.hpp"

namespace peerlane::node {

using AccountPtr = std::shared_ptr<scheduler::TenantAccount>;

/// What departed clients have left that still counts against them. Thread-safe.
///
/// A client takes over the account of a departed one of its name; two that are connected never
/// share one. A client without a name cannot be recognised, and starts afresh. So that coming back
/// is no way around the limits, such clients may leave nothing more once those that have gone hold
/// more, together, than one client may.
class Accounts {
 public:
  explicit Accounts(const Config& config) : config_(config) {}

  AccountPtr open(const std::string& name);
  /// Once its client's work has settled. `space` is the one that it was in.
  void close(const AccountPtr& account, std::uint64_t space);

  // These throw `resource_limit` if a client without a name may not do that now.
  void check_keep(const scheduler::TenantAccount& account);
  void check_message(const scheduler::TenantAccount& account, std::uint64_t space);

 private:
  /// An account lives only as long as something counts against it.
  template <class Key>
  using Departed = std::multimap<Key, std::weak_ptr<scheduler::TenantAccount>>;

  const Config& config_;
  std::mutex mutex_;
  Departed<std::string> named_;
  std::vector<std::weak_ptr<scheduler::TenantAccount>> nameless_keepers_;
  Departed<std::uint64_t> nameless_senders_;  ///< By space.
  std::size_t sweep_at_ = 0;
};

}  // namespace peerlane::node
