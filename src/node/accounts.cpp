#include "node/accounts.hpp"

#include <tuple>

namespace peerlane::node {
namespace {

auto left_in(const scheduler::TenantAccount& account) {
  return std::tuple(account.kept_buffers.load(), account.messages.load(),
                    account.turn_records.load(), account.memory_bytes.load());
}

}  // namespace

// Of several that have gone under one name, it gets the one that holds the most.
AccountPtr Accounts::open(const std::string& name) {
  const std::lock_guard lock(mutex_);
  AccountPtr fullest;
  auto place = named_.end();
  for (auto [entry, end] = named_.equal_range(name); entry != end; ++entry) {
    AccountPtr account = entry->second.lock();
    if (!account || (fullest && left_in(*account) <= left_in(*fullest))) continue;
    fullest = std::move(account);
    place = entry;
  }
  if (!fullest) return std::make_shared<scheduler::TenantAccount>(name);
  named_.erase(place);
  return fullest;
}

void Accounts::close(const AccountPtr& account, std::uint64_t space) {
  const std::lock_guard lock(mutex_);
  if (!account->name.empty()) {
    named_.emplace(account->name, account);
  } else {
    if (account->kept_buffers > 0) nameless_keepers_.emplace_back(account);
    if (account->messages > 0) nameless_senders_.emplace(space, account);
  }
  const auto size = [&] {
    return named_.size() + nameless_keepers_.size() + nameless_senders_.size();
  };
  if (size() < sweep_at_) return;
  std::erase_if(named_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(nameless_keepers_, [](const auto& entry) { return entry.expired(); });
  std::erase_if(nameless_senders_, [](const auto& entry) { return entry.second.expired(); });
  sweep_at_ = 2 * size() + 64;
}

void Accounts::check_keep(const scheduler::TenantAccount& account) {
  if (!account.name.empty()) return;
  std::uint64_t count = 0;
  std::uint64_t bytes = 0;
  const std::lock_guard lock(mutex_);
  for (const auto& entry : nameless_keepers_) {
    const AccountPtr departed = entry.lock();
    if (!departed || departed->kept_buffers == 0) continue;
    count += departed->kept_buffers;
    bytes += departed->memory_bytes;
  }
  if (count > config_.runtime.limits.kept_buffers || bytes > config_.limits.client_memory_bytes)
    raise(Errc::resource_limit,
          "keep: clients without a name have left {} kept buffers of {} bytes, which is past "
          "limits.kept_buffers or limits.client_memory_bytes; give this client a `.name`, or drop "
          "some that `peerlane status` lists",
          count, bytes);
}

void Accounts::check_message(const scheduler::TenantAccount& account, std::uint64_t space) {
  if (!account.name.empty()) return;
  std::uint64_t count = 0;
  std::uint64_t bytes = 0;
  const std::lock_guard lock(mutex_);
  for (auto [entry, end] = nameless_senders_.equal_range(space); entry != end; ++entry) {
    if (const AccountPtr departed = entry->second.lock()) {
      count += departed->messages;
      bytes += departed->message_bytes;
    }
  }
  const Limits& limits = config_.runtime.limits;
  if (count > limits.pending_operations || bytes > limits.message_bytes)
    raise(Errc::resource_limit,
          "send_message: clients without a name have left {} messages of {} bytes in this space, "
          "which is past limits.pending_operations or limits.message_bytes; give this client a "
          "`.name`, or receive them",
          count, bytes);
}

}  // namespace peerlane::node
