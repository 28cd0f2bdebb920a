#include "kernels/step_order.hpp"

#include <algorithm>
#include <cstring>

namespace peerlane::kernels {
namespace {

/// What a block moves with all its loads in flight at once, in words.
constexpr std::uint64_t tile_words = std::uint64_t{StepOrder::threads} * 4;

/// Past this, tiles grow, so that those of a full order can be counted in 32 bits.
constexpr std::uint64_t max_tiles = 1 << 24;

std::uint32_t tiles_of(std::uint64_t bytes, unsigned word) {
  return static_cast<std::uint32_t>(std::min((bytes - 1) / (tile_words * word) + 1, max_tiles));
}

}  // namespace

void StepOrder::begin(Address activity, std::uint32_t max_blocks) noexcept {
  activity_ = activity;
  count_ = tiles_ = 0;
  shares_ = max_blocks;
  word_ = 0;
}

void StepOrder::add(Copy run, Claim claim) noexcept {
  items_[count_++] = {run, claim.word, claim.token, tiles_};
  tiles_ += tiles_of(run.bytes, 16);
}

void StepOrder::scatter(Operand to, Operand from, Claim claim,
                        const std::array<Copy, 2>& uploads) noexcept {
  const Scatter all{{{0, 0, to.bytes.size()}, claim.word, claim.token, 0},
                    Side(to),
                    Side(from),
                    {{{uploads[0], 0, 0, 0}, {uploads[1], 0, 0, 0}}}};
  std::memcpy(static_cast<void*>(items_.data()), &all, sizeof all);
  count_ = 1;
  word_ = static_cast<std::uint16_t>(std::min(word_of(to.bytes), word_of(from.bytes)));
  // The kernel looks up four tiles at once, if there are enough for all blocks.
  const std::uint32_t tiles = tiles_of(to.bytes.size(), word_);
  tiles_ = std::max(std::min(tiles, shares_), (tiles + 3) / 4);
}

std::uint32_t StepOrder::seal(std::uint64_t tag) noexcept {
  const std::size_t used =
      sizeof *this - sizeof items_ + (word_ != 0 ? sizeof(Scatter) : count_ * sizeof(Item));
  vectors_ = static_cast<std::uint16_t>((used + 15) / 16);
  shares_ = std::min(shares_, tiles_);
  tag_.store(tag, std::memory_order_release);
  return shares_;
}

// A scattered copy goes with its uploads, and the kernel must see all of that or none.
void StepOrder::strike(std::uint32_t item) noexcept {
  if (word_ != 0) return strike_all();
  std::atomic_ref(items_[item].copy.bytes) = 0;
}

void StepOrder::end_activity() const noexcept {
  if (activity_ != 0) std::atomic_ref(*static_cast<std::uint64_t*>(pointer_to(activity_))) = 0;
}

}  // namespace peerlane::kernels
