#pragma once

#include <array>
#include <boost/container/static_vector.hpp>
#include <deque>
#include <memory>
#include <optional>

#include "base/clock.hpp"
#include "device/round.hpp"

namespace peerlane::device {

/// Keeps count of which moves the parked steps of a stream are for. The steps are all alike, so
/// whichever round is due first takes the first step. Pure, and not thread-safe.
class StepQueue {
 public:
  /// A step that is kept for moves that are yet to come.
  struct Reservation {
    const void* group = nullptr;  ///< While others may join it.
    unsigned seats = 0;
    unsigned empty_seats = 0;
    std::uint64_t bytes = 0;
    Round round{};
    bool has_step = false;
    bool is_over = false;
    Time due_at{};  ///< Until then it waits for more to join.
    Time due_by{};  ///< Each that joins puts that off, but not past this.
  };
  using ReservationPtr = std::shared_ptr<Reservation>;

  struct Due {
    Round round;
    Time since;
    std::uint64_t last_for = 0;  ///< As its moves have it.
    bool is_promised = false;    ///< Whether it had a reservation.
    bool has_step = false;
    const Reservation* ahead_of = nullptr;  ///< The group whose empty seats it no longer waits for.
  };

  /// A seat for one move. Those of one `group` may share a step, so each must get its move, or be
  /// left, within moments. In a flood they wait a little for each other.
  ReservationPtr reserve(const void* group, std::uint64_t bytes, bool is_flood, Time now);
  /// Gives a seat its move, which it takes; or with null, leaves it.
  void fill(const ReservationPtr& reservation, Move* move, Time now);
  /// For a move without a seat. One that `is_promised` has had one, and is owed a step.
  void add(Move&& move, Time now, bool is_promised = false);
  /// For a round that had a step, and has not run there.
  void put_back(Round round, Time now);
  /// Keeps the memory of a list, for a round to come.
  void recycle(std::vector<Move> list);
  /// Ends the groups whose time has come. Returns when to call it again.
  Time close_groups(Time now);

  /// Whether a reservation, or a round that had one, has no step.
  bool lacks_step();
  /// Another step is parked.
  void add_step() noexcept { ++spare_steps_; }
  /// One of them will get no kernel after all.
  void lose_step() noexcept { --spare_steps_; }
  /// True if a parked step has no use, and the caller must now let it go.
  bool take_spare_step();

  /// The first round that has a step or can take one, which the caller must now let go. If
  /// the stream `is_full`, that may be a reservation's, which is then owed another.
  std::optional<Due> take_with_step(bool is_full);
  /// The first that `suits`, for another stream, or for a step that is not yet queued.
  template <class Suits>
  std::optional<Due> take(Suits suits) {
    for (std::deque<Due>& line : due_) {
      if (const auto found = std::ranges::find_if(line, suits); found != line.end())
        return remove(line, found);
    }
    return {};
  }
  /// Moves the moves that are abandoned, or all, to `dropped`.
  void drop(bool all, std::vector<Move>& dropped);

  [[nodiscard]] bool has_due() const noexcept { return !due_[0].empty() || !due_[1].empty(); }
  /// When the round that has waited longest fell due.
  [[nodiscard]] Time due_since() const noexcept;

 private:
  void close(Reservation& reservation, Time now);
  void take_back(Reservation& group);
  void append(Due due, bool goes_first);
  void append(Move&& move, Time now, bool is_promised, bool has_step);
  Due remove(std::deque<Due>& line, const std::deque<Due>::iterator& place);
  void share_out_steps();
  Round new_round();

  std::array<std::deque<Due>, 2> due_;  ///< Small rounds, which go first, and large ones.
  std::deque<ReservationPtr> stepless_;
  std::vector<ReservationPtr> groups_;
  boost::container::static_vector<std::vector<Move>, 4> spare_lists_;
  std::ptrdiff_t spare_steps_ = 0;  ///< Below 0, so many are owed.
  std::size_t due_with_step_ = 0;
  std::size_t due_and_lacking_ = 0;
};

}  // namespace peerlane::device
