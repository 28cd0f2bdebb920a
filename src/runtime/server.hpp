#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "backend/trace.hpp"
#include "base/mailbox.hpp"
#include "memory/block.hpp"
#include "runtime/operation.hpp"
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

 protected:
  ~Reporter() = default;
};

/// A device's thread, and the only user of its streams. It issues what it is given, in the order
/// given for each lane, and reaps fences. It never waits for one, compiles, or runs a user's code.
class Server final : public transfer::Endpoint {
 public:
  Server(const std::string& name, backend::Context& context, std::size_t lane_count,
         Reporter& reporter);
  ~Server() override { stop(); }

  /// Any thread. Takes an operation with a lane, or a gate.
  void submit(Operation& operation);

  /// Joins the thread. All operations but gates must have finished; those are given up.
  void stop();

  /// Ahead of a `submit`.
  void prefetch_mailbox() const noexcept { prefetch(deliveries_); }

  [[nodiscard]] backend::Context& context() const noexcept override { return context_; }
  void post(std::function<void()> task) override { tasks_.push(std::move(task)); }
  void copy(Direction direction, Selection view, Address host, Done done) override;

 private:
  /// Operations that one fence covers.
  struct Batch {  // NOLINT(bugprone-exception-escape): moving a small_vector does not allocate
    boost::container::small_vector<Operation*, 4> operations;
    backend::FencePtr fence;
    kernels::Signal signal;  ///< If the last operation gives one, ahead of the fence.
  };
  struct Queue {
    std::unique_ptr<backend::Stream> stream;
    std::deque<Operation*> waiting;
    std::deque<Batch> running;
    std::size_t running_count = 0;
    kernels::Signal signal;  ///< The latest that was offered.
    Batch open;              ///< Issued, and not yet fenced.
    Time close_at;
    unsigned since_overlap = ~0U;  ///< Operations since the last one that `overlaps`, or many.
  };
  struct Delivery {
    Operation* operation;
    Queue* queue;  ///< Null for a gate.
  };
  struct Watch {
    backend::FencePtr fence;
    Done done;
  };

  std::unique_ptr<backend::Stream> make_stream();
  void run();
  void idle(Spinner& spinner);
  bool collect();
  bool issue(Queue& queue);
  static bool issue_chain(Queue& queue);
  void issue_one(Queue& queue);
  static bool may_stay_open(const Queue& queue);
  void close_batch(Queue& queue);
  bool reap(Queue& queue);
  void watch(backend::FencePtr fence, Done done);
  bool reap_watches();
  void check_context(const Failure& failure);

  backend::Context& context_;
  Reporter& reporter_;

  const backend::Trace trace_;
  memory::Block flags_;        ///< A pinned line for each queue's signals; empty on `host`.
  std::vector<Queue> queues_;  ///< Their contents are confined to the thread.

  alignas(cache_line) Doorbell bell_;
  alignas(cache_line) Mailbox<Delivery> deliveries_{bell_};
  alignas(cache_line) Mailbox<std::function<void()>> tasks_{bell_};

  // Confined to the thread.
  alignas(cache_line) std::unique_ptr<backend::Stream> staging_in_;
  std::unique_ptr<backend::Stream> staging_out_;
  std::map<std::uint64_t, std::deque<Watch>> watches_;  ///< By the timeline of the fence.
  std::vector<Operation*> scratch_;
  std::vector<Delivery> due_deliveries_;
  std::vector<std::function<void()>> due_tasks_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace peerlane::runtime
