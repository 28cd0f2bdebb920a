#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/failure.hpp"
#include "runtime/service.hpp"
#include "scheduler/tenant.hpp"

namespace peerlane::runtime {

/// One kept buffer, for people.
struct KeptInfo {
  std::string name;
  std::size_t device = 0;
  std::uint64_t bytes = 0;
  std::uint64_t client = 0;  ///< The `Tenant::number` of its keeper.
  std::string client_name;
  std::chrono::nanoseconds age{};
};

/// Buffers that a runtime holds by name. All tenants share the names, and each has the limit to
/// itself. Thread-safe.
class KeptBuffers {
 public:
  using Kept = detail::Kept;

  explicit KeptBuffers(std::uint64_t limit) : limit_(limit) {}

  void keep(std::string_view name, Kept buffer, const scheduler::Tenant* tenant) {
    const std::lock_guard lock(mutex_);
    if (closed_) raise(Errc::shutting_down, "the runtime has been closed; make a new one");
    if (buffers_.contains(name))
      raise(Errc::invalid_argument, "a buffer is kept as {} already; drop it first", quote(name));
    const std::shared_ptr<scheduler::TenantAccount>& account =
        tenant != nullptr ? tenant->account : own_;
    if (account->kept_buffers >= limit_)
      raise(Errc::resource_limit, "{} buffers are kept{}, which is limits.kept_buffers; drop some",
            account->kept_buffers.load(), tenant != nullptr ? " for this client" : "");
    buffers_.emplace(name,
                     Entry{std::move(buffer), account, tenant != nullptr ? tenant->number : 0});
    ++account->kept_buffers;
  }

  Kept open(std::string_view name) {
    const std::lock_guard lock(mutex_);
    return find(name)->second.buffer;
  }

  void drop(std::string_view name) {
    std::unique_lock lock(mutex_);
    const auto dropped = buffers_.extract(find(name));
    --dropped.mapped().account->kept_buffers;
    lock.unlock();
  }

  std::vector<KeptInfo> list() {
    const std::lock_guard lock(mutex_);
    std::vector<KeptInfo> all;
    all.reserve(buffers_.size());
    for (const Time now = Clock::now(); const auto& [name, entry] : buffers_)
      all.push_back({name, entry.buffer.memory->device, entry.buffer.extent.size(), entry.client,
                     entry.account->name, now - entry.since});
    return all;
  }

  /// They hold their runtime, so it could not end with them.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    const Buffers dropped = std::exchange(buffers_, {});
    lock.unlock();
  }

 private:
  struct Entry {
    Kept buffer;
    std::shared_ptr<scheduler::TenantAccount> account;
    std::uint64_t client;
    Time since = Clock::now();
  };
  using Buffers = std::map<std::string, Entry, std::less<>>;

  Buffers::iterator find(std::string_view name) {
    const auto found = buffers_.find(name);
    if (found == buffers_.end())
      raise(Errc::not_found, "no buffer is kept as {}; check the name", quote(name));
    return found;
  }

  const std::uint64_t limit_;
  const std::shared_ptr<scheduler::TenantAccount> own_ =
      std::make_shared<scheduler::TenantAccount>();
  std::mutex mutex_;
  Buffers buffers_;
  bool closed_ = false;
};

}  // namespace peerlane::runtime
