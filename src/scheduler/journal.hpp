#pragma once

#include <boost/intrusive/list.hpp>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "scheduler/operation.hpp"

namespace peerlane::scheduler {

/// What `sync` covers on one device: its unsettled operations, in call order, and the failures that
/// nobody has looked at. Guarded by the scheduler's lock.
///
/// It holds a reference to each such failure. Those that it gives up go into `released`, for the
/// caller to drop outside the lock.
class Journal {
 public:
  using Operations = boost::intrusive::list<
      Operation, boost::intrusive::constant_time_size<false>,
      boost::intrusive::member_hook<Operation, decltype(Operation::journal_hook),
                                    &Operation::journal_hook>>;
  using Released = boost::container::small_vector<Operation*, 160>;

  /// Follows the operations, for the timeline.
  class Observer {
   public:
    virtual void on_admitted(Operation& operation) = 0;
    /// Nothing comes before it any more, since `last` has gone.
    virtual void on_cleared(Operation& operation, const Operation& last) = 0;
    /// Also of one that was refused, and so never admitted.
    virtual void on_settled(Operation& operation, Time now) = 0;

   protected:
    ~Observer() = default;
  };

  [[nodiscard]] Operations& unsettled() noexcept { return unsettled_; }

  /// Null for none. It first hears of those that are unsettled now.
  void observe(Observer* observer);

  void admit(Operation& operation) {
    unsettled_.push_back(operation);
    if (observer_ != nullptr) [[unlikely]]
      observer_->on_admitted(operation);
  }
  void note_cleared(Operation& operation, const Operation& last) {
    if (observer_ != nullptr && operation.journal_hook.is_linked()) [[unlikely]]
      observer_->on_cleared(operation, last);
  }
  void settle(Operation& operation, Time now, Released& released);

  /// Gives up the failures up to `sequence`, and returns a reference to the first unseen one.
  Operation* take_failures(std::uint64_t sequence, Released& released);

 private:
  struct Entry {
    std::uint64_t sequence;
    Operation* face;
  };

  template <class Predicate>
  void drop_if(Released& released, Predicate predicate);
  void compact(Released& released);

  Operations unsettled_;
  Observer* observer_ = nullptr;
  std::vector<Entry> failures_;
  std::size_t compact_at_ = 0;
};

}  // namespace peerlane::scheduler
