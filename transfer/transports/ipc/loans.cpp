#include "transfer/transports/ipc/loans.hpp"

#include <list>

namespace peerlane::transfer {
namespace {

struct Orphans {
  std::mutex mutex;
  std::list<std::pair<std::shared_ptr<const OwnBoard>, std::vector<Loans::LoanPtr>>> all;
};

/// Never destroyed: what is left at the process's exit must not be freed.
Orphans& orphans() {
  static auto* const instance = new Orphans;
  return *instance;
}

bool has_orphans() {
  const std::lock_guard lock(orphans().mutex);
  return !orphans().all.empty();
}

}  // namespace

bool Loans::may_lend(std::span<const memory::Registration> ranges, std::uint64_t limit) {
  std::vector<LoanPtr> live;  // Let go of after the lock.
  const std::lock_guard lock(mutex_);
  if (std::ranges::all_of(ranges, [&](const memory::Registration& range) {
        const auto found = loans_.find(range.id);
        return !range.owner || (found != loans_.end() && !found->second.expired());
      }))
    return true;
  std::erase_if(loans_, [&](const auto& entry) { return !live.emplace_back(entry.second.lock()); });
  std::uint64_t kept = 0;
  for (const LoanPtr& loan : live) kept += loan && loan->owner.use_count() == 1 ? loan->bytes : 0;
  return kept <= limit;
}

Loans::LoanPtr Loans::lend(const memory::Registration& range) {
  const std::lock_guard lock(mutex_);
  LoanPtr loan = loans_[range.id].lock();
  if (!loan)
    loans_[range.id] = loan = std::make_shared<const Loan>(Loan{range.owner, range.extent.size()});
  return loan;
}

void Loans::end(LoanPtr loan) {
  callback_thread_.post([ended = std::move(loan)] {});
}

void Loans::orphan(std::vector<LoanPtr> loans, std::shared_ptr<const OwnBoard> board,
                   net::Network& network) {
  {
    const std::lock_guard lock(orphans().mutex);
    orphans().all.emplace_back(std::move(board), std::move(loans));
  }
  if (!is_watching_.exchange(true)) watch_orphans(network);
}

void Loans::watch_orphans(net::Network& network) {
  network.after(std::chrono::milliseconds(250), [this, &network] {
    is_watching_ = false;
    if (!has_orphans()) return;
    callback_thread_.post([] { end_orphans(); });
    if (!is_watching_.exchange(true)) watch_orphans(network);
  });
}

void Loans::end_orphans() {
  decltype(Orphans::all) ended;
  const std::lock_guard lock(orphans().mutex);
  auto& all = orphans().all;
  for (auto next = all.begin(); next != all.end();) {
    const auto each = next++;
    if (each->first->is_released()) ended.splice(ended.end(), all, each);
  }
}

}  // namespace peerlane::transfer
