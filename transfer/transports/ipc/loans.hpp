#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/worker.hpp"
#include "memory/registry.hpp"
#include "transfer/transports/ipc/neighbour.hpp"

namespace peerlane::transfer {

/// Keeps the owners of wrapped memory that peers have mapped by an IPC handle, since it must not be
/// freed before they have closed that. Thread-safe.
class Loans {
 public:
  struct Loan {
    std::shared_ptr<const void> owner;
    std::uint64_t bytes;
  };
  using LoanPtr = std::shared_ptr<const Loan>;

  explicit Loans(Worker& callback_thread) : callback_thread_(callback_thread) {}

  /// Unless all of `ranges` are lent already: false once more than `limit` bytes are kept only by
  /// their loans. So a program that wraps new memory again and again cannot pile it up.
  bool may_lend(std::span<const memory::Registration> ranges, std::uint64_t limit);
  /// It is kept until all of these have been given to `end` or `orphan`.
  LoanPtr lend(const memory::Registration& range);
  void end(LoanPtr loan);
  /// For those of a connection that has ended. They last, even beyond this runtime, until the
  /// connection's `board` is released.
  void orphan(std::vector<LoanPtr> loans, std::shared_ptr<const OwnBoard> board,
              net::Network& network);

  /// Ends those of the process's orphans that can, on this thread.
  static void end_orphans();

 private:
  void watch_orphans(net::Network& network);

  Worker& callback_thread_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<const Loan>> loans_;  ///< By segment.
  std::atomic<bool> is_watching_{false};
};

}  // namespace peerlane::transfer
