#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/completion.hpp"
#include "base/lease.hpp"
#include "base/mailbox.hpp"
#include "device/launcher.hpp"
#include "device/route_copies.hpp"
#include "device/steps.hpp"
#include "memory/pool.hpp"

namespace peerlane::device {

/// One device: its context, pools, streams and launcher, and the thread that issues work to them.
/// That thread never waits for a fence, compiles, or runs a user's code. It knows no graph and no
/// peer. Thread-safe.
///
/// A caller that would only spin until a command is in its stream may *stand in* for the thread,
/// on the lanes. The command, and the driver's own state, then stay in one core's cache.
class DeviceServer {
 public:
  struct Options {
    std::size_t index = 0;
    std::size_t lane_count = 0;
    Limits limits{};
    Alignment alignment{};
    bool exports = false;  ///< Whether other processes should be able to map its pool.
  };

  DeviceServer(const Site& site, const Options& options, Reporter& reporter);
  DeviceServer(const DeviceServer&) = delete;
  DeviceServer& operator=(const DeviceServer&) = delete;
  ~DeviceServer() { stop(); }

  /// Starts the thread. Until then, work only queues.
  void start(const std::string& thread_name);
  /// Joins the thread. All commands but gates must have finished; those are given up.
  void stop();
  /// Gives back what is free. May wait for running kernels.
  void trim();

  void submit(Command& command, Placement placement) { issuer_.submit(command, placement); }
  /// A *gate* has no work and no lane. It finishes when its one fence has passed.
  void submit_gate(Command& gate) { issuer_.submit_gate(gate); }
  /// Ahead of a `submit`.
  void prefetch_mailbox() const noexcept { issuer_.prefetch_mailbox(); }
  /// The end of a gate that was submitted is awaited, and no command's will show it.
  void hurry_gates() {
    post([this] { issuer_.hurry_gates(); });
  }

  /// For a caller's thread, which holds no lock. Runs the lanes until `awaited` has started, or for
  /// some microseconds; a backlog is left to the thread. The caller is likely to come again, so the
  /// thread leaves the lanes alone for a little longer.
  void stand_in(const detail::Completion& awaited);
  /// Has the thread take the lanes back at once.
  void recall() noexcept { lease_.end(); }

  /// Runs `task` on the thread.
  void post(std::function<void()> task) { tasks_.push(std::move(task)); }
  /// Copies after no other work, and calls `move.done` once the device has stopped touching both
  /// ends: on the thread, on one that stands in for it, or on the poller of its steps. It calls no
  /// driver, and with a `seat` no other thread need do so.
  void move(Move&& move, Steps::Seat seat = {});
  /// A move between a view of the device and pinned memory at `host`.
  [[nodiscard]] Move staging_move(Direction direction, Selection view, Address host,
                                  Done done) const;
  /// Has the abandoned moves that it has not begun fail soon.
  void drop_abandoned();
  [[nodiscard]] bool has_steps() const noexcept { return steps && steps->can_copy(); }
  /// For a caller's thread, which holds no lock. Waits until the thread has issued what it can, so
  /// that none of it comes to lie behind a waiter. Only the caller knows whether it `has_commands`.
  void flush(bool has_commands);

  [[nodiscard]] backend::Context& context() const noexcept { return *context_; }

 private:
  const std::shared_ptr<backend::Context> context_;

 public:
  const std::shared_ptr<Steps> steps;  ///< Its context's; null on `host`.
  const std::shared_ptr<memory::Registry> registry;
  memory::Pool pool;
  const std::shared_ptr<memory::Pool> pinned;  ///< Shared with the results of reads.
  Launcher launcher;
  Copier copier;

 private:
  void run();
  bool step(bool has_mail);
  void idle(Spinner& spinner);

  alignas(cache_line) Doorbell bell_;
  alignas(cache_line) Mailbox<std::function<void()>> tasks_{bell_};
  /// Only a hint: `issuing_` is what keeps two threads apart.
  alignas(cache_line) Lease lease_;

  /// Held by whoever uses the streams, `issuer_` or `copier`.
  alignas(cache_line) SpinMutex issuing_;
  Issuer issuer_;
  alignas(cache_line) RouteCopies route_copies_{issuer_, copier};
  SpinMutex choosing_;  ///< Held from the choice against steps until the move is submitted.

  // Confined to the thread.
  alignas(cache_line) std::vector<std::function<void()>> due_tasks_;
  bool lanes_are_busy_ = false;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace peerlane::device
