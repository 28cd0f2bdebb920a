#pragma once

#include <peerlane/peerlane.hpp>

#include <array>
#include <cstdint>
#include <memory>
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

/// Slots of equal size on two devices. Each timed transfer of a round has its own, so every byte of
/// every transfer is checked.
class Payload {
 public:
  Payload(const Setup& setup, const PayloadKernels& kernels, std::uint64_t slot_bytes,
          std::uint64_t slots);

  [[nodiscard]] std::uint64_t slots() const { return sources_.size(); }
  [[nodiscard]] std::uint64_t offset(std::uint64_t slot) const { return slot * stride_; }
  [[nodiscard]] Route route() const { return route_; }
  [[nodiscard]] CopyBaseline& baseline() const { return *baseline_; }

  /// A `send` and its `receive`, of one slot.
  [[nodiscard]] std::array<Transfer, 2> post(std::uint64_t slot) const {
    return {from_.send(slot, sources_[slot], options_),
            to_.receive(slot, targets_[slot], options_)};
  }

  /// Gives the source new bytes, none of them zero, and poisons the target; runs `transfers`; and
  /// returns how many bytes of the target are wrong, between the slots too.
  template <class Transfers>
  std::uint64_t checked(Transfers transfers) {
    renew();
    transfers();
    return count_wrong_bytes();
  }

 private:
  void renew();
  [[nodiscard]] std::uint64_t count_wrong_bytes() const;

  const PayloadKernels& kernels_;
  Device from_;
  Device to_;
  TransferOptions options_;
  std::uint64_t slot_bytes_;
  std::uint64_t stride_;
  std::uint64_t seed_ = 0;
  Buffer source_;
  Buffer target_;
  Buffer wrong_;
  std::vector<Buffer> sources_;
  std::vector<Buffer> targets_;
  Route route_;
  std::unique_ptr<CopyBaseline> baseline_;
};

}  // namespace peerlane::bench
