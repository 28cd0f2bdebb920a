#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "backend/trace.hpp"
#include "base/mailbox.hpp"
#include "device/command.hpp"
#include "device/completion_check.hpp"
#include "device/copier.hpp"
#include "device/fence_watcher.hpp"

namespace peerlane::device {

/// A device's lanes. It issues what it is given, in the order given for each lane, and reaps
/// fences; it never waits for one. But for submissions, it is guarded by its server's lock.
class Issuer {
 public:
  struct LaneRules {
    LaneListener* listener;
    /// So many batches may be in its stream at once; 0 for as many as fit.
    std::size_t max_batches = 0;
    /// A kernel, or with `max_batches` a batch, takes no more copies once it has this much, so that
    /// the first do not wait long.
    std::uint64_t shared_bytes = std::uint64_t{16} << 20;
  };

  /// It begins with `lane_count` lanes of the reporter's, and has room for `more`. `bell` rings
  /// when there is mail, and on `host` when a fence passes.
  Issuer(backend::Context& context, Copier& copier, std::size_t lane_count, std::size_t more,
         Reporter& reporter, Doorbell& bell);

  /// Before the first submission.
  void add_lanes(std::size_t count, const LaneRules& rules);
  [[nodiscard]] std::size_t lane_count() const noexcept { return queues_.size(); }

  // Any thread. As `DeviceServer` has them.
  void submit(Command& command, Placement placement);
  void submit_gate(Command& gate) { deliveries_.push({.command = &gate}); }
  void prefetch_mailbox() const noexcept { prefetch(deliveries_); }

  /// The bell has rung.
  void notice_mail() noexcept { has_mail_ = true; }
  /// Has the gates that were submitted so far polled without pause.
  void hurry_gates() noexcept { has_mail_ = must_hurry_ = true; }
  /// Fails the abandoned commands that wait for room on a lane with `max_batches`.
  void drop_abandoned();
  /// Issues what has room, and reports what has finished. False if there was nothing to do.
  bool step();
  /// Steps until nothing more can be issued without waiting for the device.
  void issue_all();
  /// Takes the mail, even in a flood. True if the next `step` makes only a few calls of the
  /// driver's.
  [[nodiscard]] bool has_little_to_issue();
  /// Whether it has fences to poll.
  [[nodiscard]] bool is_busy() const noexcept;
  /// Gives up the gates, and frees the streams.
  void close();

 private:
  /// Commands that one fence covers.
  struct Batch {  // NOLINT(bugprone-exception-escape): moving a small_vector does not allocate
    boost::container::small_vector<Command*, 4> commands;
    CompletionCheck completion;
    /// The fences of this context that it waits for. Another context's might end by a fault that
    /// leaves this one untouched.
    boost::container::small_vector<backend::FencePtr, 2> awaited;
    std::size_t entries = 0;  ///< What it has put in the stream.
    bool inspected = false;   ///< Whether one of them is.
  };
  /// Small, because each of its cache lines crosses from the caller's core.
  struct Delivery {
    static constexpr std::uint16_t gate = 0xffff;

    Command* command = nullptr;
    // All of its work, if that is one run and follows nothing: the server need not look at it then.
    Address to = 0;
    Address from = 0;
    std::uint32_t bytes = 0;
    std::uint16_t queue = gate;
    std::uint8_t lane_gap = 0;
    std::uint8_t shared_runs : 7 = 0;
    bool has_waits : 1 = false;
  };
  struct Queue {
    [[nodiscard]] bool has_room() const noexcept {
      return rules.max_batches == 0 || running.size() < rules.max_batches;
    }

    LaneRules rules{};
    std::unique_ptr<backend::Stream> stream;
    std::deque<Delivery> waiting;
    std::deque<Batch> running;
    std::size_t entries = 0;  ///< Of its batches.
    kernels::Signal signal;   ///< The latest that was offered.
    Batch open;               ///< Issued, and not yet fenced.
    Time close_at;
    unsigned since_overlap = ~0U;  ///< Commands since the last one that `overlaps`, or many.
  };

  bool collect();
  void end_flood();
  bool issue(Queue& queue);
  static bool issue_chain(Queue& queue);
  std::size_t issue_copies(Queue& queue);
  void issue_one(Queue& queue);
  void make_waits(Queue& queue);
  static bool is_complete(const Queue& queue);
  static bool may_stay_open(const Queue& queue);
  void close_batch(Queue& queue);
  bool reap(Queue& queue);
  void inspect(const Batch& batch);
  void check_context(const Failure& failure);

  backend::Context& context_;
  Copier& copier_;
  Reporter& reporter_;
  Doorbell& bell_;
  const SignalFlags flags_;
  const backend::Trace trace_;

  alignas(cache_line) Mailbox<Delivery> deliveries_;

  alignas(cache_line) std::vector<Queue> queues_;
  std::size_t used_queues_ = 0;  ///< None after these has ever had a command.
  FenceWatcher gates_;
  std::vector<Command*> scratch_;
  std::vector<Delivery> due_deliveries_;
  bool has_mail_ = false;
  bool must_hurry_ = false;
  /// In a flood of small copies it leaves the mailbox alone until then, so that more share a
  /// kernel.
  std::optional<Time> flood_until_;
};

}  // namespace peerlane::device
