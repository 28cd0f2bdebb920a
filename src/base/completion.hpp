#pragma once

#include <peerlane/bytes.hpp>
#include <peerlane/peers.hpp>
#include <peerlane/transfer.hpp>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/call_stack.hpp"
#include "base/clock.hpp"
#include "base/failure.hpp"

namespace peerlane {

class Worker;

namespace detail {

/// What a future refers to: an outcome that is set once, and who waits for it. Thread-safe.
class Completion {
 public:
  Completion() = default;
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  virtual ~Completion() = default;

  // It starts with one reference. The last one's holder gives it back to its service.
  void retain() noexcept { references_.fetch_add(1, std::memory_order_relaxed); }
  /// `retain`, while no other thread knows of it.
  void share() noexcept { references_.store(2, std::memory_order_relaxed); }
  [[nodiscard]] bool release() noexcept {
    return references_.load(std::memory_order_acquire) == 1 ||
           references_.fetch_sub(1, std::memory_order_acq_rel) == 1;
  }
  [[nodiscard]] std::uint32_t references() const noexcept {
    return references_.load(std::memory_order_acquire);
  }

  [[nodiscard]] bool settled() const noexcept { return has(is_settled); }
  [[nodiscard]] bool started_or_settled() const noexcept { return has(is_started | is_settled); }
  /// False if `deadline` came first.
  bool wait(Time deadline = never) noexcept { return wait_for_any(is_settled, deadline); }
  /// Waits for `start()` or `settle()`.
  bool wait_started(Time deadline) noexcept {
    return wait_for_any(is_settled | is_started, deadline);
  }

  /// Once settled: throws the failure, if any, which from then on counts as seen.
  void rethrow();
  void mark_seen() noexcept { flags_.fetch_or(is_seen); }
  [[nodiscard]] bool seen() const noexcept { return has(is_seen); }

  void on_ready(std::function<void()> callback);

  // The results of the operations that have one, once they have succeeded.
  [[nodiscard]] virtual std::vector<Bytes> bytes() const { return {}; }
  [[nodiscard]] virtual Message message() const { return {}; }
  [[nodiscard]] virtual std::shared_ptr<const Exposed> exposed() const { return {}; }
  [[nodiscard]] virtual Report report() const { return {}; }
  [[nodiscard]] virtual std::chrono::nanoseconds device_time() const { return {}; }

  // These two are cheap enough to call under a lock. If they return true, `notify` must follow.
  [[nodiscard]] bool start() noexcept { return (flags_.fetch_or(is_started) & has_sleeper) != 0; }
  [[nodiscard]] bool settle() noexcept {
    return (flags_.fetch_or(is_settled) & (has_sleeper | has_callback)) != 0;
  }
  void notify(Worker& callback_thread);

  /// The producer's to set until `settle()`; constant afterwards.
  Failure failure;

 private:
  /// A thread is about to wait for it.
  virtual void before_wait() noexcept {}
  /// That thread spins, and may do work in the meantime. The last call has `is_last`.
  virtual void while_spinning(bool /*is_last*/) noexcept {}
  /// Its failure is about to be thrown to the application.
  virtual void before_throw() noexcept {}

  enum : std::uint32_t {
    is_settled = 1,
    is_started = 2,
    is_seen = 4,
    has_sleeper = 8,
    has_callback = 16,
  };

  struct Callback {
    std::function<void()> call;
    Callback* next;
  };

  [[nodiscard]] bool has(std::uint32_t flags) const noexcept {
    return (flags_.load(std::memory_order_acquire) & flags) != 0;
  }
  bool wait_for_any(std::uint32_t flags, Time deadline) noexcept;
  void take_callbacks(const std::function<void(std::function<void()>)>& run);

  std::atomic<std::uint32_t> references_{1};
  std::atomic<std::uint32_t> flags_{0};
  std::atomic<Callback*> callbacks_{nullptr};  ///< Newest first.
  const std::unique_ptr<const CallStack> call_stack_{CallStack::is_wanted() ? CallStack::capture()
                                                                            : nullptr};
};

}  // namespace detail
}  // namespace peerlane
