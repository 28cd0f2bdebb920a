#pragma once

#include <peerlane/peerlane.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "tools/bench/baseline.hpp"
#include "tools/bench/cases.hpp"

namespace peerlane::bench {

/// The kernels that make and check a payload.
struct PayloadKernels {
  explicit PayloadKernels(const Device& device);

  Kernel generate;
  Kernel verify;
};

// The transfers of `bytes` in one round: of those that go one at a time, and of a burst.
inline std::uint64_t single_slots(std::uint64_t bytes) {
  return std::clamp<std::uint64_t>((64 << 20) / bytes, 1, 128);
}
inline std::uint64_t burst_slots(std::uint64_t bytes) {
  return std::clamp<std::uint64_t>((256 << 20) / bytes, 2, 4096);
}

inline constexpr std::uint64_t block_count = 8192;

/// For each side, `count` of twice as many blocks.
BlockLists draw_blocks(std::uint64_t count, std::mt19937_64& random);

/// Slots of equal size on two devices, `stride` apart, and the check of every byte.
class Slots {
 public:
  /// `stride` is a multiple of 8. If `packs`, so is `slot_bytes`, and the target has no gaps.
  Slots(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
        std::uint64_t stride, std::uint64_t count, bool packs = false);

  [[nodiscard]] const Buffer& source() const { return source_; }
  [[nodiscard]] const Buffer& target() const { return target_; }
  [[nodiscard]] std::uint64_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] std::uint64_t offset(std::uint64_t slot) const { return slot * stride_; }

  /// From now on only these slots are to move, in place of each to its own place.
  void expect(const BlockLists& lists);

  /// A `send` and its `receive`.
  [[nodiscard]] std::array<Transfer, 2> post(std::uint64_t id, const Buffer& from,
                                             const Buffer& to) const {
    return {from_.send(id, from, options_), to_.receive(id, to, options_)};
  }
  /// The same, until both have settled.
  [[nodiscard]] Report move(const Buffer& from, const Buffer& to) const {
    const auto [sent, got] = post(0, from, to);
    sent.wait_for(forever);
    return got.get();
  }

  /// Gives the source new bytes, none of them zero, and poisons the target; runs `transfers`; and
  /// returns how many bytes of the target are wrong, between the slots too.
  template <class Transfers>
  std::uint64_t checked(Transfers transfers) {
    renew();
    transfers();
    return count_wrong_bytes();
  }

  /// The same, with the bytes that it had last.
  template <class Transfers>
  std::uint64_t checked_again(Transfers transfers) {
    --seed_;
    return checked(transfers);
  }
  /// The first step alone, for a process whose target is another's.
  void renew();

 private:
  [[nodiscard]] std::uint64_t count_wrong_bytes() const;

  const PayloadKernels& kernels_;
  Device from_;
  Device to_;
  TransferOptions options_;
  std::uint64_t slot_bytes_;
  std::uint64_t stride_;
  std::uint64_t target_stride_;
  std::uint64_t seed_ = 0;
  Buffer source_;
  Buffer target_;
  Buffer wrong_;
  Buffer origins_;  ///< Empty, or for each slot of the target, the source's or else all ones.
};

/// Slots that each go by a transfer of their own, so that every byte of every transfer is checked.
class Payload : public Slots {
 public:
  Payload(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
          std::uint64_t slots);

  [[nodiscard]] std::uint64_t slots() const { return sources_.size(); }
  [[nodiscard]] CopyBaseline& baseline() const { return *baseline_; }
  /// With its size, route and baseline.
  [[nodiscard]] Result result(const char* name) const;

  /// `first_id` keeps two payloads apart.
  [[nodiscard]] std::array<Transfer, 2> post(std::uint64_t slot, std::uint64_t first_id = 0) const {
    return Slots::post(first_id + slot, sources_[slot], targets_[slot]);
  }

  // These add a checked sample: the time for each slot, when all are started and then awaited.
  void burst(Result& result);
  void burst(Result& result, CopyBaseline& bare);

 private:
  std::vector<Buffer> sources_;
  std::vector<Buffer> targets_;
  Route route_;
  std::unique_ptr<CopyBaseline> baseline_;
};

}  // namespace peerlane::bench
