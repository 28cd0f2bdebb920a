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

Stager::Stager(device::DeviceServer& home, std::uint64_t limit_bytes)
    : home_(home),
      slot_bytes_(
          std::clamp(limit_bytes / wanted_slots / min_bytes * min_bytes, min_bytes, largest_slot)),
      slot_limit_(limit_bytes / slot_bytes_) {}

void Stager::free_slots() noexcept {
  for (const Address slot : std::exchange(free_, {})) {
    home_.context().free(backend::Space::pinned, {slot, slot + slot_bytes_});
  }
}

void Stager::move(Place from, Place to, device::Done done) {
  const std::uint64_t bytes = from.view.size();
  home_.post([this, move = std::make_shared<Move>(
                        Move{std::move(from), std::move(to), bytes, std::move(done)})] {
    waiting_.push_back(move);
    pump();
  });
}

void Stager::pump() {
  assert(thread_.is_this_one());
  while (!waiting_.empty()) {
    const std::shared_ptr<Move> move = waiting_.front();
    Address slot = 0;
    if (!move->failure && move->bytes > 0) {
      move->failure = attempt([&] { slot = take_slot(); });
      if (slot == 0 && !move->failure) return;
    }
    waiting_.pop_front();
    if (slot == 0) {
      move->started = move->bytes;
      if (move->chunks_under_way == 0) move->done(move->failure);
      continue;
    }
    const std::uint64_t size = std::min(slot_bytes_, move->bytes - move->started);
    const Chunk chunk{move, move->started, {slot, slot + size}};
    move->started += size;
    ++move->chunks_under_way;
    if (move->started < move->bytes) waiting_.push_back(move);
    fill(chunk);
  }
}

/// 0 if one will come free. Slots are pinned when first needed, and kept.
Address Stager::take_slot() {
  if (!free_.empty()) {
    const Address slot = free_.back();
    free_.pop_back();
    return slot;
  }
  if (slot_count_ == slot_limit_) return 0;
  const Address slot = home_.context().allocate(backend::Space::pinned, slot_bytes_);
  if (slot == 0 && slot_count_ == 0) {
    raise(Errc::out_of_memory,
          "{} bytes cannot be pinned for staging; free host memory, or lower limits.staging_bytes",
          slot_bytes_);
  }
  slot_count_ += slot != 0 ? 1 : 0;
  return slot;
}

void Stager::fill(const Chunk& chunk) {
  copy(chunk.move->from, device::Direction::download, chunk,
       [this, chunk](const Failure& failure) { failure ? finish(chunk, failure) : drain(chunk); });
}

void Stager::drain(const Chunk& chunk) {
  copy(chunk.move->to, device::Direction::upload, chunk,
       [this, chunk](const Failure& failure) { finish(chunk, failure); });
}

void Stager::finish(const Chunk& chunk, const Failure& failure) {
  home_.post([this, chunk, failure] {
    Move& move = *chunk.move;
    free_.push_back(chunk.slot.begin);
    if (!move.failure) move.failure = failure;
    if (--move.chunks_under_way == 0 && move.started == move.bytes) move.done(move.failure);
    pump();
  });
}

void Stager::copy(const Place& place, device::Direction direction, const Chunk& chunk,
                  device::Done done) {
  Selection part = place.view.part(chunk.offset, chunk.slot.size());
  if (place.server != nullptr) {
    place.server->copy(direction, std::move(part), chunk.slot.begin, std::move(done));
    return;
  }
  home_.post([direction, part = std::move(part), slot = chunk.slot.begin, done = std::move(done)] {
    const Selection packed{{slot, slot + part.size()}};
    direction == device::Direction::upload ? memory::copy_now(part, packed)
                                           : memory::copy_now(packed, part);
    done({});
  });
}

}  // namespace peerlane::transfer
