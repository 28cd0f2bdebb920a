// A *step* is a copy kernel that is queued before its work is known. The host later leaves an
// *order* for it in pinned memory, and lets it go, with no call of the driver's. step.cu has the
// same structs.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "kernels/operands.hpp"

namespace peerlane::kernels {

/// In pinned memory: what the host and a stream's steps tell each other. Rounds count from 1.
struct StepWords {
  static constexpr std::uint32_t gone = ~std::uint32_t{0};

  std::atomic<std::uint32_t> arrived;  ///< Not 0 once the stream has come to its wait.
  /// The last round that may run. For a step that stays it is twice that, plus 1 to let it leave.
  std::atomic<std::uint32_t> go;
  std::atomic<std::uint32_t> begun;  ///< The last round that has looked at its order.
  std::atomic<std::uint32_t> ended;  ///< The last that has ended; or `gone`.
};

/// Lets another process stop a copy into its memory. All is in host memory that the two share.
struct Claim {
  /// The copy is skipped unless this word still holds `token`.
  Address word = 0;
  std::uint32_t token = 0;
  /// A word of 8 bytes that is not 0 while the copy may be running, and is never the same twice.
  Address activity = 0;
};

/// Runs of bytes, or one copy of any two selections. It lies in pinned memory.
class alignas(16) StepOrder {
 public:
  static constexpr std::uint32_t threads = 512;
  static constexpr std::size_t max_runs = 128;

  struct Item {
    Copy copy;
    Address claim;
    std::uint32_t token;
    std::uint32_t first_tile;
  };
  /// What a short step is launched with, for a round of the lane.
  struct Short {
    struct {
      Address words;
      Address order;
      std::uint64_t tag;
    } arguments;
    std::uint64_t bytes;
  };

  /// Empties it. No copy takes more than `max_blocks`.
  void begin(Address activity, std::uint32_t max_blocks) noexcept;
  void add(Copy run, Claim claim) noexcept;
  /// In place of `add`. The kernel first makes those of `uploads` that are not empty, whose sizes
  /// are multiples of 16.
  void scatter(Operand to, Operand from, Claim claim, const std::array<Copy, 2>& uploads) noexcept;
  /// Addresses it to the round that has this tag. Returns how many blocks have a share in it.
  std::uint32_t seal(std::uint64_t tag) noexcept;

  [[nodiscard]] std::uint32_t count() const noexcept { return count_; }
  /// Of one that is sealed. Nothing unless it is one run, of one tile.
  [[nodiscard]] std::optional<Short> as_short(const StepWords& words) const noexcept {
    if (word_ != 0 || tiles_ != 1 || count_ != 1) return {};
    return Short{{address_of(&words), address_of(this), tag_}, items_[0].copy.bytes};
  }

  // These count only if the round has not `begun` afterwards.
  void strike(std::uint32_t item) noexcept;
  void strike_all() noexcept { tag_ = 0; }

  /// For one whose kernel has died.
  void end_activity() const noexcept;

 private:
  struct Scatter {
    Item whole;
    Side to;
    Side from;
    std::array<Item, 2> uploads;
  };

  std::atomic<std::uint64_t> tag_{0};
  Address activity_ = 0;
  std::uint32_t count_ = 0;
  std::uint32_t tiles_ = 0;
  std::uint32_t shares_ = 0;
  std::uint16_t word_ = 0;              ///< The width of a scattered copy's accesses; else 0.
  std::uint16_t vectors_ = 0;           ///< How much of this is in use, in units of 16 bytes.
  std::array<Item, max_runs> items_{};  ///< Or a `Scatter`.
};

struct StepArguments {
  /// Of the device memory at `counts`, which is zero before and after.
  static constexpr std::uint64_t counts_bytes = 16;

  Address words = 0;
  Address counts = 0;
  Address order = 0;
  Address shared_order = 0;     ///< Device memory with room for a `StepOrder`.
  std::uint64_t first_tag = 0;  ///< Each round's is one more. An order with another is not its own.
  std::uint32_t first_round = 0;
  /// If not 0, it runs round after round until it is let go. All its blocks must fit at once.
  std::uint32_t stays = 0;
};

}  // namespace peerlane::kernels
