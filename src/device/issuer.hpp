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
  /// Lane `n` signals through `flags[n]`. `bell` rings when there is mail, and on
  /// `host` when a fence passes.
  Issuer(backend::Context& context, Copier& copier, const SignalFlags& flags,
         std::size_t lane_count, Reporter& reporter, Doorbell& bell);

  // Any thread. As `DeviceServer` has them.
  void submit(Command& command, Placement placement);
  void submit_gate(Command& gate) { deliveries_.push({.command = &gate}); }
  void prefetch_mailbox() const noexcept { prefetch(deliveries_); }

  /// The bell has rung.
  void notice_mail() noexcept { has_mail_ = true; }
  /// Has the gates that were submitted so far polled without pause.
  void hurry_gates() noexcept { has_mail_ = must_hurry_ = true; }
  /// Issues what has room, and reports what has finished. False if there was nothing to do.
  bool step();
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
  static bool may_stay_open(const Queue& queue);
  void close_batch(Queue& queue);
  bool reap(Queue& queue);
  void inspect(const Batch& batch);
  void check_context(const Failure& failure);

  backend::Context& context_;
  Copier& copier_;
  Reporter& reporter_;

  const backend::Trace trace_;

  alignas(cache_line) Mailbox<Delivery> deliveries_;

  alignas(cache_line) std::vector<Queue> queues_;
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
