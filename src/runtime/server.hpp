#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "backend/trace.hpp"
#include "base/mailbox.hpp"
#include "memory/block.hpp"
#include "runtime/operation.hpp"
#include "transfer/copier.hpp"
#include "transfer/copy_queue.hpp"
#include "transfer/endpoint.hpp"

namespace peerlane::runtime {

/// Where a server says what became of its operations. Called on the server's thread.
class Reporter {
 public:
  using Operations = std::span<Operation* const>;

  virtual void fenced(Operations operations, const backend::FencePtr& fence) = 0;
  /// The server's last word on them; with a `failure`, they did not do their work.
  virtual void finished(Operations operations, const Failure& failure) = 0;
  /// The device refused it, or its inspection did. It is still fenced and finished like any other.
  virtual void refused(Operation& operation, const Failure& failure) = 0;
  virtual void lost(const backend::Context& context, const Failure& fault) = 0;

  /// `fenced`, or without a fence `finished`, for whichever thread next takes the lock: in a flood
  /// that is the caller, whose cache holds the operations. Reports keep their order.
  virtual void hand_over(Operations operations, backend::FencePtr fence) = 0;
  /// Makes sure that all that was handed over has been taken.
  virtual void catch_up() = 0;

 protected:
  ~Reporter() = default;
};

/// A device's thread, and the only user of its streams. It issues what it is given, in the order
/// given for each lane, and reaps fences. It never waits for one, compiles, or runs a user's code.
class Server final : public transfer::Endpoint {
 public:
  Server(const std::string& name, backend::Context& context, transfer::Copier& copier,
         std::size_t lane_count, Reporter& reporter);
  ~Server() override { stop(); }

  /// Any thread. Takes an operation with a lane, or a gate.
  void submit(Operation& operation);

  /// Joins the thread. All operations but gates must have finished; those are given up.
  void stop();

  /// Ahead of a `submit`.
  void prefetch_mailbox() const noexcept { prefetch(deliveries_); }

  [[nodiscard]] backend::Context& context() const noexcept override { return context_; }
  [[nodiscard]] const transfer::Copier& copier() const noexcept override { return copier_; }
  void post(std::function<void()> task) override { tasks_.push(std::move(task)); }
  void copy(Direction direction, Selection view, Address host, Done done) override;
  void move(Move move) override { moves_.push(std::move(move)); }
  void drop_abandoned() override {
    post([this] { route_copies_.sweep_soon(); });
  }

 private:
  /// Operations that one fence covers.
  struct Batch {  // NOLINT(bugprone-exception-escape): moving a small_vector does not allocate
    boost::container::small_vector<Operation*, 4> operations;
    backend::FencePtr fence;
    std::size_t entries = 0;  ///< What it has put in the stream.
    bool inspected = false;   ///< Whether one of them is.
    kernels::Signal signal;   ///< If the last operation gives one, ahead of the fence.
  };
  /// Small, because each of its cache lines crosses from the caller's core.
  struct Delivery {
    static constexpr std::uint16_t gate = 0xffff;

    Operation* operation = nullptr;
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
    unsigned since_overlap = ~0U;  ///< Operations since the last one that `overlaps`, or many.
  };

  struct Watch {
    backend::FencePtr fence;
    Done done;
  };

  std::unique_ptr<backend::Stream> make_stream();
  Address signal_flag(std::size_t queue);
  void run();
  void idle(Spinner& spinner);
  bool collect();
  bool issue(Queue& queue);
  static bool issue_chain(Queue& queue);
  std::size_t issue_copies(Queue& queue);
  void issue_one(Queue& queue);
  static void make_waits(Queue& queue);
  static bool may_stay_open(const Queue& queue);
  void close_batch(Queue& queue);
  bool reap(Queue& queue);
  void inspect(const Batch& batch);
  void watch(backend::FencePtr fence, Done done);
  bool reap_watches();
  void check_context(const Failure& failure);

  backend::Context& context_;
  transfer::Copier& copier_;
  Reporter& reporter_;

  const backend::Trace trace_;
  memory::Block flags_;        ///< Pinned lines for the queues' signals; empty on `host`.
  std::vector<Queue> queues_;  ///< Their contents are confined to the thread.

  alignas(cache_line) Doorbell bell_;
  alignas(cache_line) Mailbox<Delivery> deliveries_{bell_};
  alignas(cache_line) Mailbox<std::function<void()>> tasks_{bell_};
  alignas(cache_line) Mailbox<Move> moves_{bell_};

  // Confined to the thread.
  alignas(cache_line) std::unique_ptr<backend::Stream> staging_in_;
  std::unique_ptr<backend::Stream> staging_out_;
  std::map<std::uint64_t, std::deque<Watch>> watches_;  ///< By the timeline of the fence.
  transfer::CopyQueue route_copies_;
  std::vector<Move> due_moves_;
  std::vector<Operation*> scratch_;
  std::vector<Delivery> due_deliveries_;
  std::vector<std::function<void()>> due_tasks_;
  /// In a flood of small copies it leaves the mailbox alone until then, so that more share a
  /// kernel.
  std::optional<Time> flood_until_;

  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace peerlane::runtime
