#include "device/route_copies.hpp"

#include <algorithm>

namespace peerlane::device {
namespace {

constexpr std::size_t first_staging_lane = 3;
/// A kernel takes no more copies once it has this much, so that the first do not wait long.
constexpr std::uint64_t kernel_bytes = std::uint64_t{32} << 20;

}  // namespace

class RouteCopies::MoveCommand final : public Command {
 public:
  MoveCommand(Move what, std::size_t own_lane, Copier& copier)
      : Command(Work::copy), move(std::move(what)), lane(own_lane), copier_(copier) {
    waits_on_host = move.plan.mover != Mover::copy && move.plan.shared_runs == 0;
    if (move.direction) return;
    const bool is_run = move.plan.is_one_local_run && move.to.size() < kernel_bytes;
    shared_runs = is_run ? 1 : move.plan.shared_runs;
  }

  [[nodiscard]] std::string full_name() const override {
    return fmt::format("copy of {} bytes for a route", move.to.size());
  }
  [[nodiscard]] bool is_awaited() const noexcept override { return move.direction.has_value(); }
  [[nodiscard]] std::uint64_t bytes_moved() const noexcept override { return move.to.size(); }
  [[nodiscard]] bool is_abandoned() const noexcept override { return move.is_over(); }

  // A peer has been told the mover already, so one that may share a kernel always takes a kernel.
  void issue(backend::Stream& stream) override {
    if (move.direction || move.plan.shared_runs == 0)
      return copier_.copy(stream, move.to, move.from, move.ends, move.plan);
    Copies copies;
    list_copies(copies);
    copier_.copy_each(stream, {copies.data(), copies.size()});
  }
  bool issue_with(backend::Stream& stream, kernels::Signal signal) override {
    return shared_runs == 1 && copier_.copy_and_signal(stream, only_copy(), move.ends, signal);
  }
  void list_copies(Copies& copies) const override {
    device::list_copies(move.to, move.from, copies);
  }
  [[nodiscard]] kernels::Copy only_copy() const override {
    return {move.to.rows_at(0).begin, move.from.rows_at(0).begin, move.to.size()};
  }

  const Move move;
  const std::size_t lane;
  Failure refusal;

 private:
  Copier& copier_;
};

// While two batches of a lane run, the next copies gather, and can still be abandoned.
RouteCopies::RouteCopies(Issuer& issuer, Copier& copier)
    : issuer_(issuer), copier_(copier), first_lane_(issuer.lane_count()) {
  issuer.add_lanes(first_staging_lane, {this, 2, kernel_bytes});
  issuer.add_lanes(lane_count - first_staging_lane, {this});
}

std::size_t RouteCopies::lane_for(const Move& move) const noexcept {
  if (move.direction) return first_staging_lane + static_cast<std::size_t>(*move.direction);
  if (move.plan.shared_runs > 0 || move.to.size() <= max_small_bytes) return 0;
  return unfinished_[2] < unfinished_[1] ? 2 : 1;
}

void RouteCopies::submit(Move move) {
  const std::size_t lane = lane_for(move);
  auto command = std::make_unique<MoveCommand>(std::move(move), lane, copier_);
  ++unfinished_[lane];
  issuer_.submit(*command.release(), {.lane = first_lane_ + lane, .is_independent = true});
}

bool RouteCopies::is_busy() const noexcept {
  return std::ranges::any_of(unfinished_, [](const auto& count) { return count > 0; });
}

void RouteCopies::refused(Command& command, const Failure& failure) {
  static_cast<MoveCommand&>(command).refusal = failure;
}

void RouteCopies::finished(Commands commands, const Failure& failure) {
  for (Command* each : commands) {
    const std::unique_ptr<MoveCommand> command(static_cast<MoveCommand*>(each));
    --unfinished_[command->lane];
    command->move.done(failure ? failure : command->refusal);
  }
}

}  // namespace peerlane::device
