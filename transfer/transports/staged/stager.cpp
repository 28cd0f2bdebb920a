#include "transfer/transports/staged/stager.hpp"

#include <algorithm>
#include <utility>

#include "memory/host_copy.hpp"

namespace peerlane::transfer {
namespace {

// Enough to keep both directions of the bus busy while a server thread is late.
constexpr std::uint64_t wanted_slots = 4;
// A larger chunk only lengthens the time in which one direction waits for the other.
constexpr std::uint64_t largest_slot = std::uint64_t{8} << 20;

}  // namespace

/// Of one call. Each part and chunk holds it, and the last to end reports the first failure.
struct Stager::Outcome {
  Outcome(device::Done report, const std::atomic<bool>* flag)
      : done(std::move(report)), is_abandoned(flag) {}
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;
  ~Outcome() { done(failure); }

  device::Done done;
  const std::atomic<bool>* is_abandoned;
  Failure failure;
};

Stager::Stager(device::DeviceServer& home, const std::shared_ptr<backend::Context>& context,
               std::uint64_t limit_bytes)
    : home_(home),
      slot_bytes_(
          std::clamp(limit_bytes / wanted_slots / min_bytes * min_bytes, min_bytes, largest_slot)),
      slots_(context, backend::Space::pinned, limit_bytes, 256, memory::Backing::plain) {}

void Stager::move(std::vector<Part> parts, device::Done done,
                  const std::atomic<bool>* is_abandoned) {
  home_.post([this, is_abandoned, parts = std::move(parts), done = std::move(done)]() mutable {
    const auto outcome = std::make_shared<Outcome>(std::exchange(done, {}), is_abandoned);
    for (const auto& [from, to] : parts) {
      if (from.view.size() == 0) continue;
      const auto move = std::make_shared<Move>(Move{{from, to}, outcome});
      if (from.is_staging && to.server != nullptr) {
        copy(*move, device::Direction::upload, 0, from.view.range, finisher(move, 0));
      } else if (to.is_staging && from.server != nullptr) {
        copy(*move, device::Direction::download, 0, to.view.range, finisher(move, 0));
      } else {
        waiting_.add(move);
      }
    }
    pump();
  });
}

void Stager::pump() {
  assert(thread_.is_this_one());
  Address slot = 0;
  Failure refusal;
  const auto takes_slot = [&](const Move&, std::uint64_t, std::uint64_t) {
    refusal = attempt([&] {
      slot = slots_.allocate_exactly(slot_bytes_);
      if (slot == 0 && slots_.usage().allocations == 0)
        raise(Errc::out_of_memory,
              "{} bytes cannot be pinned for staging; free host memory, or lower "
              "limits.staging_bytes",
              slot_bytes_);
    });
    return refusal || slot != 0;
  };
  const auto start = [&](const MovePtr& move, std::uint64_t offset, std::uint64_t bytes) {
    move->is_over = refusal != nullptr;
    if (refusal) return finisher(move, 0)(refusal);
    const Extent chunk{slot, slot + bytes};
    copy(*move, device::Direction::download, offset, chunk,
         [this, move, offset, chunk](const Failure& failure) {
           device::Done finish = finisher(move, chunk.begin);
           if (failure) return finish(failure);
           copy(*move, device::Direction::upload, offset, chunk, std::move(finish));
         });
  };
  waiting_.pump([&](const auto&) { return slot_bytes_; }, takes_slot, start);
}

device::Done Stager::finisher(MovePtr move, Address slot) {
  return [this, move = std::move(move), slot](const Failure& failure) {
    home_.post([this, move, slot, failure] {
      if (slot != 0) slots_.release(slot);
      if (failure) move->is_over = true;
      if (!move->outcome->failure) move->outcome->failure = failure;
      pump();
    });
  };
}

void Stager::copy(const Move& move, device::Direction direction, std::uint64_t offset, Extent slot,
                  device::Done done) {
  const Place& place = direction == device::Direction::upload ? move.part.to : move.part.from;
  Selection part = place.view.part(offset, slot.size());
  if (place.server != nullptr) {
    device::Move chunk =
        place.server->staging_move(direction, std::move(part), slot.begin, std::move(done));
    chunk.is_abandoned = move.outcome->is_abandoned;
    return place.server->move(std::move(chunk));
  }
  home_.post([direction, part = std::move(part), slot, done = std::move(done)] {
    direction == device::Direction::upload ? memory::copy_now(part, {slot})
                                           : memory::copy_now({slot}, part);
    done({});
  });
}

}  // namespace peerlane::transfer
