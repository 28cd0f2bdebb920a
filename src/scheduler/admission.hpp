#pragma once

#include <peerlane/limits.hpp>

#include <condition_variable>
#include <functional>

#include "scheduler/graph.hpp"
#include "scheduler/tenant.hpp"

namespace peerlane::scheduler {

/// The limits on queued work, of the runtime and of each tenant. Guarded by the scheduler's lock,
/// which a caller lets go of while it waits for room. A tenant may be null.
class Admission {
 public:
  Admission(const Limits& limits, const Graph& graph) : limits_(limits), graph_(graph) {}

  /// Waits while the queue is full and draining. Returns why the operation is refused, if it is.
  /// One that is `exempt()` would let other work go on, and passes any limit.
  template <class Lock, class Exempt>
  Failure wait_for_room(Lock& lock, const Operation& operation, const Tenant* tenant, Time deadline,
                        Exempt exempt) {
    while (true) {
      if (draining_ && !closed_ && !exempt()) return draining_;
      const Limit limit = limit_reached(operation, tenant);
      if (limit.name == nullptr || closed_ || exempt()) return {};
      if (Failure stuck = wait_for_drain(lock, deadline, limit)) return stuck;
    }
  }

  /// As `Scheduler::admit_input`.
  template <class Lock>
  Failure admit_input(Lock& lock, Operation& operation, std::uint64_t bytes) {
    while (!operation.failure && !closed_ && operation.stage_reached == Stage::held) {
      const Limit limit = write_limit_reached(bytes, operation.tenant);
      if (limit.name == nullptr) {
        take(operation, bytes);
        break;
      }
      if (Failure stuck = wait_for_drain(lock, never, limit)) return stuck;
    }
    return operation.failure ? operation.failure : closure();
  }

  // The stations of an operation.
  void entered(Operation& operation, Tenant* tenant);
  static void started(Operation& operation) noexcept;
  /// Tells its tenant, too.
  void settled(Operation& operation);
  void retired(const Operation& operation) noexcept { unretired_ -= operation.is_gate ? 0 : 1; }
  /// Room may have come.
  void notify() {
    if (waiting_ > 0) room_.notify_all();
  }

  /// From now on, operations that are not exempt are refused with `cause`.
  void drain(const Failure& cause);
  void close();
  /// What calls fail with once it is closed; else null.
  [[nodiscard]] Failure closure() const;
  [[nodiscard]] bool is_closed() const noexcept { return closed_; }

  /// Whether an external operation may soon end without a further call.
  std::function<bool()> externals_drain = [] { return false; };

 private:
  struct Limit {
    const char* name = nullptr;  ///< Null if none is reached.
    std::uint64_t value = 0;
    const Tenant* owner = nullptr;  ///< If it is one tenant's.
  };

  [[nodiscard]] Limit limit_reached(const Operation& operation, const Tenant* tenant) const;
  [[nodiscard]] Limit write_limit_reached(std::uint64_t bytes, const Tenant* tenant) const;
  [[nodiscard]] Failure refusal(const Limit& limit) const;
  void take(Operation& operation, std::uint64_t bytes) noexcept;

  template <class Lock>
  Failure wait_for_drain(Lock& lock, Time deadline, const Limit& limit) {
    // Others' work frees nothing of a tenant's own limit.
    const bool runs = (limit.owner != nullptr ? limit.owner->running : graph_.in_flight()) > 0;
    if ((!runs && !externals_drain()) || Clock::now() >= deadline) return refusal(limit);
    ++waiting_;
    // Nothing rings when an external operation turns out to have no partner.
    const Clock::duration look_again =
        runs ? std::chrono::hours(1) : Clock::duration(std::chrono::milliseconds(1));
    room_.wait_until(lock, std::min(deadline, Clock::now() + look_again));
    --waiting_;
    return {};
  }

  std::uint64_t unretired_ = 0;
  std::uint64_t taken_bytes_ = 0;
  unsigned waiting_ = 0;
  bool closed_ = false;
  Failure draining_;
  const Limits& limits_;
  const Graph& graph_;
  std::condition_variable_any room_;
};

}  // namespace peerlane::scheduler
