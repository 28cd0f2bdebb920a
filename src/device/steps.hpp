#pragma once

#include <peerlane/stream.hpp>

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <set>

#include "device/step_queue.hpp"
#include "device/stream_words.hpp"

namespace peerlane::device {

/// Runs one GPU context's copies on steps that were queued ahead, and follows the caller's streams
/// by words. So those copies start and end while the application keeps the driver to itself, as a
/// module load or a free does until all GPU work has ended. Thread-safe.
///
/// Steps are parked in a stream of its own, the *lane*. Streams may share a hardware queue, so a
/// caller's stream that waits for a transfer could hold the lane back. That wait is therefore a
/// step too, a *waiter*, which runs whatever the lane does not.
///
/// A wait and the kernel behind it are two calls of the driver's. A load or a free that begins
/// between them blocks the second, and waits for the first. So a wait can always be let go while it
/// is *unfinished*.
class Steps {
 public:
  /// Keeps a step for one move.
  class Seat {
   public:
    Seat() = default;
    Seat(Seat&&) noexcept = default;
    Seat& operator=(Seat&& other) noexcept {
      std::swap(steps_, other.steps_);
      reservation_.swap(other.reservation_);
      return *this;
    }
    ~Seat();

    explicit operator bool() const noexcept { return reservation_ != nullptr; }

   private:
    friend class Steps;

    Steps* steps_ = nullptr;
    StepQueue::ReservationPtr reservation_;
  };

  /// Holds a caller's stream back for as long as it lives.
  class Waiter {
   public:
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter();

    /// For `Move::last_for`.
    const std::uint64_t id;

   private:
    friend class Steps;

    Waiter(Steps& steps, std::uint64_t number)
        : id(number), steps_(steps), slot_(steps.words_.take()) {
      ++steps.waiter_count_;
    }

    /// Above those of the lane, which are its steps' numbers.
    [[nodiscard]] std::uint64_t tag_of(std::uint32_t round) const noexcept {
      return std::uint64_t{1} << 63 | id << 32 | round;
    }

    Steps& steps_;
    const StreamWords::Slot slot_;
    std::uint32_t blocks_ = 0;  ///< 0 if it runs no kernel.
    std::uint32_t rounds_ = 0;
    std::list<Waiter*>::iterator place_;
    Time queued_by_ = never;  ///< If the driver has not taken all of it by then, it is let go.
  };

  /// So many steps may be in the lane. The driver blocks its caller at about twice that.
  static constexpr std::uint64_t max_queued = 240;

  /// Without `kernels` it runs no copy, and only follows and holds streams.
  Steps(std::shared_ptr<backend::Context> context,
        std::shared_ptr<const kernels::CopyKernels> kernels);
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps();

  // Set before the first use. They are called under any lock.
  std::function<void()> wake_poller;  ///< Somebody must call `poll` while this `is_busy`.
  std::function<void()> ask_server;   ///< Somebody must call `tend`.
  /// Set once somebody answers `wake_poller`. Until then, no step would be seen to end.
  std::atomic<bool> is_polled{false};

  [[nodiscard]] bool can_copy() const noexcept { return kernels_ != nullptr; }
  [[nodiscard]] bool has_waiters() const noexcept { return waiter_count_ > 0; }
  /// Whether a waiter or a step is parked. A copy that goes any other way may be stuck behind it.
  [[nodiscard]] bool holds_a_queue() {
    const std::lock_guard lock(mutex_);
    return has_waiters() || released_ < queued_;
  }

  // These call the driver, so no lock may be held.
  /// False if `stream` is idle. If not, `poll` calls `done` once all that it now holds has ended.
  bool watch(peerlane::Stream stream, const Done& done);
  /// `bytes` is the size of the transfer that the stream waits for. `flush` is called once this
  /// `has_waiters`, and before the stream is held.
  std::unique_ptr<Waiter> park(peerlane::Stream stream, std::uint64_t bytes,
                               const std::function<void()>& flush);
  /// Queues the steps that seats and moves lack. No seat that was reserved before needs the driver
  /// after this.
  void queue() noexcept;
  /// The same, and looks for a fault, which it returns.
  Failure tend() noexcept;
  /// After the last move, and while it is still polled. If a copy engine is stuck, no memory is
  /// freed until that has ended.
  void close();

  // These do not.
  /// As `StepQueue::reserve`. It has its step after the next `queue`.
  Seat reserve(const void* group, std::uint64_t bytes);
  /// The move has its tables. `poll` calls its `done` once the device has stopped touching both
  /// ends.
  void submit(Move&& move, Seat seat);
  /// Has the abandoned moves that have not begun fail soon.
  void drop_abandoned();

  [[nodiscard]] bool is_busy() const noexcept {
    return look_at_.load() != never || words_.is_busy();
  }
  /// For one thread at a time, under no lock. False if nothing has ended.
  bool poll(Time now);

 private:
  using Lock = std::unique_lock<SpinMutex>;
  using Ended = std::pair<std::vector<Move>, Failure>;

  /// A round that a step has been given.
  struct Running {
    Round round;
    kernels::StepOrder* order;
    kernels::StepWords* words;
    std::uint32_t number;
    Time since;
    bool was_struck = false;  ///< Too late to know whether it ran, so it must run again.
    std::optional<StreamWords::Slot> left_slot{};  ///< That of its waiter, once that has ended.

    [[nodiscard]] bool has_begun() const noexcept;
    [[nodiscard]] bool has_ended() const noexcept;
  };

  static constexpr std::size_t lane_orders = 4;

  [[nodiscard]] kernels::StepOrder& order(std::size_t index) const noexcept;
  /// Device memory that holds `StepWords::gone`. An engine tells its end soonest by copying that.
  [[nodiscard]] Extent gone_word() const noexcept;
  [[nodiscard]] kernels::StepArguments arguments(StreamWords::Slot slot,
                                                 std::size_t order_index) const noexcept;
  /// False if the driver has taken longer than `patience`. Then `waiter` does not hold the stream.
  bool hold(peerlane::Stream stream, Waiter& waiter, std::uint32_t blocks,
            std::chrono::nanoseconds patience);
  /// Lets go of the waiters that are stuck halfway into a stream. Returns when to call it again.
  Time let_go_of_unfinished(Time now);
  /// Counts the step that is being parked, if it should go before its launch has returned.
  bool count_unfinished();
  /// Makes the move that is due by a copy engine, if it may be and is alone. Leaves it for a step
  /// if that takes more than moments.
  void try_engine(Lock& lock);
  /// False unless it has ended well.
  bool copy_by_engine(const Move& move) noexcept;
  /// False if the driver has refused.
  bool queue_one(Lock& lock);
  void look(Time now);
  /// After anything has changed: lets steps go, and says when to look again.
  Time dispatch(Time now);
  void look_by(Time time);
  /// Of steps.
  [[nodiscard]] bool lane_is_full() const noexcept;
  /// For another round.
  [[nodiscard]] bool lane_has_room() const noexcept;
  std::uint32_t give_to_lane(Round round, Time now);
  void give_to_waiter(Time now);
  /// The lane's first round, if it was given by then and has not begun.
  std::optional<Round> take_back(Time given_by);
  /// True if the round is over.
  bool reap(Running& running, Time now);
  void end(std::vector<Move> moves, const Failure& failure);

  const std::shared_ptr<backend::Context> context_;
  const std::shared_ptr<const kernels::CopyKernels> kernels_;
  StreamWords words_;
  /// The lane's orders, and then the one that all waiters share.
  const memory::Block orders_;
  /// A shared order for the lane, one for the waiters, the counts of each slot, and `gone_word`.
  const memory::Block scratch_;
  const StreamWords::Slot lane_slot_ = words_.take();
  kernels::StepWords& lane_words_ = words_[lane_slot_];
  std::unique_ptr<backend::Stream> lane_;
  std::unique_ptr<backend::Stream> downloads_;  ///< For `try_engine`.
  std::atomic<bool> engine_is_late_{false};
  std::mutex queueing_;  ///< Held across the driver's calls, around the lock below.

  alignas(cache_line) std::atomic<Time> look_at_{never};
  std::atomic<std::size_t> waiter_count_{0};
  // The poller's.
  alignas(cache_line) std::uint32_t last_seen_ = 0;
  Time check_at_ = never;
  std::vector<Ended> reported_;
  Failure known_fault_;

  alignas(cache_line) SpinMutex mutex_;
  StepQueue queue_;
  std::uint64_t queued_ = 0;  ///< The lane's steps.
  std::uint64_t released_ = 0;
  /// So many of the last of `queued_` have no kernel, and so will never be seen to end.
  std::uint64_t last_refused_ = 0;
  std::set<std::uint64_t> duds_;             ///< Parked, without their kernel.
  std::optional<std::uint32_t> stalled_at_;  ///< The lane gets no round until it has come so far.
  std::deque<Running> on_lane_;
  std::optional<Running> on_waiter_;
  std::list<Waiter*> waiters_;  ///< Those that run a kernel.
  std::vector<Waiter*> unfinished_waiters_;
  bool is_parking_ = false;  ///< A step is on its way into the lane, and is not in `queued_`.
  /// The holder of `queueing_` has yet to make a driver call that another's seat may count on.
  bool owes_call_ = false;
  std::atomic<std::uint64_t> last_waiter_{0};
  std::vector<Ended> ended_;
  bool has_abandoned_ = false;
  bool has_asked_ = false;
  bool wants_check_ = false;
  Failure fault_;
};

}  // namespace peerlane::device
