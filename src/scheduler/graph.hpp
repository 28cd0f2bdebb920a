#pragma once

#include <cstdint>
#include <vector>

#include "scheduler/access_table.hpp"
#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// The order among a runtime's operations: what waits for what, what may start, and what fails with
/// what. Guarded by the scheduler's lock; it makes no device call.
///
/// An operation retires, and its future settles, once it has finished and all before it have
/// retired. A pair moves as one. An operation that fails while held settles at once.
///
/// The calls below only note their event; `run` works out what follows.
class Graph {
 public:
  class Listener {
   public:
    /// Give it to its server. Of a pair, only the send.
    virtual void on_start(Operation& operation) = 0;
    /// It has a fence, and somebody is waiting for that.
    virtual void on_fenced(Operation& operation) = 0;
    /// It has failed, and is external: its work must end.
    virtual void on_aborted(Operation& operation, const Failure& cause) = 0;
    /// It failed while held.
    virtual void on_withdrawn(Operation& operation, const Failure& cause) = 0;
    virtual void on_settled(Operation& operation) = 0;
    /// The graph is done with it; it must stay alive until `run` has returned.
    virtual void on_retired(Operation& operation) = 0;

   protected:
    ~Listener() = default;
  };

  explicit Graph(Listener& listener) : listener_(listener) {}

  /// Why the newest operation cannot run: some of the bytes that it reads are marked. Or null.
  [[nodiscard]] static Failure marked_input(const Operation& operation);

  /// Enters the newest operation, after `gate` if that is not null.
  void admit(Operation& operation, Operation* gate);
  /// Fails the newest operation without entering it: it only leaves its marks.
  void reject(Operation& operation, const Failure& cause);
  /// Joins the newest half with its partner, or fails both if they would wait for each other.
  void pair(Operation& newest, Operation& partner);

  void fenced(Operation& operation, const backend::FencePtr& fence);
  void finished(Operation& operation);
  void fail(Operation& operation, const Failure& cause) { failing_.push_back({&operation, cause}); }

  /// For a started receive whose copy was in a stream of a lost context. Later work on the receiver
  /// relied on that stream to come after earlier work.
  void sever(Operation& receive, const Failure& fault);

  void run();

  /// Started and not finished, but for the external ones.
  [[nodiscard]] std::uint64_t in_flight() const noexcept { return in_flight_; }
  [[nodiscard]] std::uint64_t edges() const noexcept { return edges_; }

 private:
  struct Failing {
    Operation* operation;
    Failure cause;
  };

  void link(Edge& edge, Operation& earlier, Operation& later);
  void try_start(Operation& operation);
  void start(Operation& lead);
  void advance(Operation& operation, Stage stage);
  void unblock(Edge& edge);
  void detach(Edge& edge);
  void apply_failure(Operation& operation, const Failure& cause);
  /// Replaces an edge from a tombstone with edges from what that waits for.
  void bypass(Edge& edge);
  /// Leaves a tombstone with no edge from another tombstone. No other operation ever has one.
  void flatten(Operation& tombstone);
  /// Lets a tombstone retire that no later operation can meet.
  void release_if_hidden(Operation& tombstone);
  void try_retire(Operation& operation);
  void retire(Operation& operation);

  Listener& listener_;
  std::uint64_t in_flight_ = 0;
  std::uint64_t edges_ = 0;
  // Lists, not recursion: a chain may be a million long.
  std::vector<Failing> failing_;
  boost::container::small_vector<Operation*, 2> retiring_;
  boost::container::small_vector<Operation*, 2> starting_;
  std::vector<Conflict> conflicts_;
};

}  // namespace peerlane::scheduler
