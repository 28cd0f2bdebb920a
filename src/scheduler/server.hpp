#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "base/mailbox.hpp"
#include "device/copier.hpp"
#include "device/copy_queue.hpp"
#include "device/endpoint.hpp"
#include "device/fence_watcher.hpp"
#include "scheduler/issuer.hpp"

namespace peerlane::scheduler {

/// A device's thread. It runs the device's lanes and does the copies of its routes. It never waits
/// for a fence, compiles, or runs a user's code.
///
/// A caller that would only spin until an operation is in its stream may *stand in* for the thread,
/// on the lanes. The operation, and the driver's own state, then stay in one core's cache.
class Server final : public device::Endpoint {
 public:
  Server(const std::string& name, backend::Context& context, device::Copier& copier,
         std::size_t lane_count, Reporter& reporter);
  ~Server() override { stop(); }

  /// Any thread. Takes an operation with a lane, or a gate.
  void submit(Operation& operation) { issuer_.submit(operation); }
  /// Ahead of a `submit`.
  void prefetch_mailbox() const noexcept { issuer_.prefetch_mailbox(); }
  /// Any thread. The end of a gate that was submitted is awaited, and no operation's will show it.
  void hurry_gates() {
    post([this] { issuer_.hurry_gates(); });
  }

  /// A caller's thread, which holds no lock. Runs the lanes until `operation` has started, or for
  /// some microseconds; a backlog is left to the thread. The caller is likely to come again, so the
  /// thread leaves the lanes alone for a little longer.
  void stand_in(const Operation& operation);
  /// Any thread. Has the thread take the lanes back at once.
  void recall() noexcept {
    if (lent_until_.load(std::memory_order_relaxed) != Time{})
      lent_until_.store({}, std::memory_order_relaxed);
  }

  /// Joins the thread. All operations but gates must have finished; those are given up.
  void stop();

  [[nodiscard]] backend::Context& context() const noexcept override { return context_; }
  [[nodiscard]] const device::Copier& copier() const noexcept override { return copier_; }
  void post(std::function<void()> task) override { tasks_.push(std::move(task)); }
  void copy(Direction direction, Selection view, Address host, Done done) override;
  void move(Move move) override { moves_.push(std::move(move)); }
  void drop_abandoned() override {
    post([this] { route_copies_.sweep_soon(); });
  }

 private:
  void run();
  bool step(bool has_mail);
  [[nodiscard]] bool routes_are_busy() const noexcept;
  void idle(Spinner& spinner);

  backend::Context& context_;
  device::Copier& copier_;
  Reporter& reporter_;
  const device::SignalFlags flags_;  ///< Of each lane, and then of `route_copies_`.

  alignas(cache_line) Doorbell bell_;
  alignas(cache_line) Mailbox<std::function<void()>> tasks_{bell_};
  alignas(cache_line) Mailbox<Move> moves_{bell_};
  /// Only a hint: `issuing_` is what keeps two threads apart.
  alignas(cache_line) std::atomic<Time> lent_until_{};

  /// Held by whoever uses the streams, `issuer_` or `copier_`.
  alignas(cache_line) SpinMutex issuing_;
  Issuer issuer_;

  // Confined to the thread.
  alignas(cache_line) std::unique_ptr<backend::Stream> staging_in_;
  std::unique_ptr<backend::Stream> staging_out_;
  device::FenceWatcher staged_;
  device::CopyQueue route_copies_;
  std::vector<Move> due_moves_;
  std::vector<std::function<void()>> due_tasks_;
  bool lanes_are_busy_ = false;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace peerlane::scheduler
