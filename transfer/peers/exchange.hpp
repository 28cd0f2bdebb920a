#pragma once

#include <peerlane/limits.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "memory/pool.hpp"
#include "net/network.hpp"
#include "transfer/endpoint.hpp"
#include "transfer/half.hpp"

namespace peerlane::transfer {

class Session;

/// This runtime's half of a transfer or a message with a peer. Its creator fills in the first group
/// of members, and the hub's mutex guards the rest until `on_end`.
struct Exchange : Half, std::enable_shared_from_this<Exchange> {
  std::string peer;
  bool is_message = false;
  /// Of a send past the queue limit, which only the other side can tell whether to admit.
  bool only_if_awaited = false;
  std::string message;
  Endpoint* endpoint = nullptr;  ///< Null if the view is of pinned memory.
  /// Called once, under no lock, when nothing touches the view any more.
  std::function<void(const Failure&)> on_end;

  Session* session = nullptr;  ///< Null once it is over.
  std::uint64_t serial = 0;
  bool is_ready = false;  ///< All the work before it has finished.
  bool is_paired = false;
  bool is_cleared = false;  ///< The same of its partner.
  Failure outcome;
  const char* reason = "";
  Time paired_at;

  std::uint64_t chunks = 0;   ///< That have been started; or of a receive, landed.
  std::vector<bool> arrived;  ///< For each chunk of a receive.
  unsigned copies_under_way = 0;
};

using ExchangePtr = std::shared_ptr<Exchange>;

/// What all of a runtime's peers share.
class Hub {
 public:
  Hub(const Limits& bounds, std::shared_ptr<memory::Pool> pool)
      : limits(bounds), staging(std::move(pool)) {}

  /// Under the mutex: has `on_end` called soon, if it is over and no copy is under way.
  void finish_if_quiet(Exchange& exchange) {
    if (exchange.session != nullptr || exchange.copies_under_way > 0) return;
    if (ended_.empty()) network->post([this] { report_ended(); });
    ended_.push_back(exchange.shared_from_this());
    ++unreported_;
  }

  [[nodiscard]] bool has_unreported() const noexcept { return unreported_ > 0; }

  /// Not under the mutex.
  void report_ended() {
    std::unique_lock lock(mutex);
    const std::vector<ExchangePtr> ended = std::exchange(ended_, {});
    lock.unlock();
    for (const ExchangePtr& exchange : ended) {
      std::exchange(exchange->on_end, {})(exchange->outcome);
      --unreported_;
    }
  }

  const Limits limits;
  const std::shared_ptr<memory::Pool> staging;
  /// Guards all state of peers. The scheduler's lock may be held around it, never within.
  std::mutex mutex;
  std::unique_ptr<net::Network> network;  ///< Null until it is needed.
  /// Halves that can end without a further call on either side.
  std::uint64_t draining = 0;

 private:
  std::vector<ExchangePtr> ended_;
  std::atomic<std::uint64_t> unreported_{0};
};

}  // namespace peerlane::transfer
