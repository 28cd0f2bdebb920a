#pragma once

#include <array>
#include <atomic>

#include "device/issuer.hpp"
#include "device/move.hpp"

namespace peerlane::device {

/// Turns the copies that routes ask of one device into commands. They wait for nothing, and have
/// lanes of their own, so no wait of other work holds them up. Thread-safe.
class RouteCopies final : private LaneListener {
 public:
  /// One for small copies; two for the others, so that one's end overlaps the next one's start;
  /// and one for each `Direction` of staging.
  static constexpr std::size_t lane_count = 5;

  /// Adds its lanes to `issuer`.
  RouteCopies(Issuer& issuer, Copier& copier);

  void submit(Move move);
  [[nodiscard]] bool is_busy() const noexcept;
  /// How many unfinished copies the move would queue behind.
  [[nodiscard]] std::size_t ahead_of(const Move& move) const noexcept {
    return unfinished_[lane_for(move)];
  }

 private:
  class MoveCommand;

  [[nodiscard]] std::size_t lane_for(const Move& move) const noexcept;
  void finished(Commands commands, const Failure& failure) override;
  void refused(Command& command, const Failure& failure) override;

  Issuer& issuer_;
  Copier& copier_;
  const std::size_t first_lane_;
  std::array<std::atomic<std::size_t>, lane_count> unfinished_{};
};

}  // namespace peerlane::device
