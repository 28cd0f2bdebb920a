// Each end makes a *board* for a connection: words in shared memory, through which the other end
// controls this one's pushes and accesses. Both write there, so nothing in it is trusted.
#pragma once

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <memory>

#include "base/shared_memory.hpp"
#include "kernels/replay_words.hpp"

namespace peerlane::transfer {

/// As docs/protocol.md has it.
struct Board {
  static constexpr std::uint32_t claim_count = 4096;
  static constexpr std::uint32_t gate_count = 4096;
  /// A multiple of every size of page.
  static constexpr std::uint64_t bytes = 64 << 10;

  /// Each holds the token of a push, or an exposure, by which this end may touch the other's
  /// memory; or 0.
  std::array<std::atomic<std::uint32_t>, claim_count> claims;
  /// For each device, as `kernels::Claim` has it: its lane's, and its waiters'.
  std::array<std::array<std::atomic<std::uint64_t>, 2>, 256> activity;
  /// Not 0 once the other end is done with the board, and has closed all IPC handles of this one.
  std::atomic<std::uint64_t> is_released;
  /// For each claim of an exposure: this end's gets that have begun and not ended.
  std::array<std::atomic<std::uint32_t>, claim_count> readers;
  /// Of this end's captured halves.
  std::array<kernels::Gate, gate_count> gates;
};

static_assert(sizeof(Board) <= Board::bytes);

class MappedBoard {
 public:
  explicit MappedBoard(const Descriptor& file)
      : memory_(file, 0, Board::bytes, SharedMemory::Access::write) {
    madvise(&words(), Board::bytes, MADV_DONTFORK);
  }

  [[nodiscard]] Extent extent() const noexcept { return memory_.extent(); }
  [[nodiscard]] Board& words() const noexcept {
    return *static_cast<Board*>(pointer_to(extent().begin));
  }

 private:
  SharedMemory memory_;
};

/// This end's.
struct OwnBoard {
  /// Whether the peer will never touch it again, nor any memory that it has mapped by an IPC
  /// handle.
  [[nodiscard]] bool is_released() const;

  Descriptor file;  ///< It may be closed once it has been sent.
  MappedBoard mapped{file};
  std::shared_ptr<const Descriptor> peers_process{};  ///< Set before it is used.
};

/// The peer's, which its end releases.
struct PeersBoard {
  explicit PeersBoard(const Descriptor& file) : mapped(std::make_shared<MappedBoard>(file)) {}
  PeersBoard(const PeersBoard&) = delete;
  PeersBoard& operator=(const PeersBoard&) = delete;
  ~PeersBoard() { words().is_released = 1; }

  [[nodiscard]] Board& words() const noexcept { return mapped->words(); }

  /// A GPU that has pinned it keeps it mapped for longer.
  const std::shared_ptr<const MappedBoard> mapped;
};

}  // namespace peerlane::transfer
