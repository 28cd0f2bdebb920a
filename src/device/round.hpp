#pragma once

#include <vector>

#include "device/move.hpp"

namespace peerlane::device {

/// Moves that one order of a step can hold.
class Round {
 public:
  /// No more moves join once it has this much, so that the first do not wait long.
  static constexpr std::uint64_t max_bytes = std::uint64_t{32} << 20;

  Round() = default;
  /// It uses the memory of `room`, which is empty.
  explicit Round(std::vector<Move> room) noexcept : moves_(std::move(room)) {}

  /// Whether a step lists the move's runs, and needs no table for it.
  static bool lists(const Move& move) noexcept { return runs_of(move) > 0; }

  [[nodiscard]] bool has_room_for(const Move& move) const noexcept;
  void add(Move&& move);

  /// Writes the order, for the round of that `tag`, and returns how many of `max_blocks` it keeps
  /// busy. Each stream that may run steps at once has an activity word of its own: the `worker`-th.
  std::uint32_t write(kernels::StepOrder& order, std::uint64_t tag, std::uint32_t max_blocks,
                      unsigned worker);
  /// Strikes the abandoned moves from the order. False if there are none.
  bool strike_abandoned(kernels::StepOrder& order);
  /// For a round that has run.
  void note_uploads() const;

  /// Takes out those that `strike_abandoned` has struck, or all.
  std::vector<Move> take_struck();
  std::vector<Move> take_all();
  [[nodiscard]] bool is_last_for(std::uint64_t waiter) const noexcept;
  /// Whether it is one move, which may try a copy engine first.
  [[nodiscard]] bool suits_engine() const noexcept {
    return moves_.size() == 1 && moves_.front().hold_ends;
  }
  [[nodiscard]] bool empty() const noexcept { return moves_.empty(); }

 private:
  struct Entry {
    Extent items{};  ///< Of the order.
    bool is_struck = false;
  };

  static std::uint32_t runs_of(const Move& move) noexcept {
    return move.to.pattern || move.from.pattern ? move.plan.shared_runs : 1;
  }

  std::vector<Move> moves_;
  std::vector<Entry> entries_;  ///< One for each of those, once the order is written.
  std::uint32_t runs_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace peerlane::device
