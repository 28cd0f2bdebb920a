// What a captured send or receive keeps in pinned memory. A replay of its graph makes no call of
// the library's, so the host and the GPUs tell each other everything there. replay.cu has the same
// structs.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/operands.hpp"

namespace peerlane::kernels {

/// The word that a half's replay waits for. A node of a graph waits for a fixed value, so this is
/// flags and no count. Each has a byte, so that no writer undoes another's store.
struct alignas(4) Gate {
  /// The word is at least this if it has a `signal` and `is_bound`, or if it `is_released`.
  static constexpr std::uint32_t open = 0x101;

  /// For a receive, the stage is full; for a send, it is empty. The partner's kernel sets it, and
  /// the half's own clears it.
  std::atomic<std::uint8_t> signal;
  // The host's.
  std::atomic<std::uint8_t> is_bound;
  std::atomic<std::uint8_t> is_released;
  std::uint8_t unused;
};

/// For all halves of one graph.
struct GraphWords {
  /// From then on they copy nothing, and touch nothing of their partners'.
  std::atomic<std::uint32_t> has_failed;
  std::atomic<std::uint32_t> has_skipped;  ///< A kernel sets it whenever that happens.
  std::atomic<std::uint32_t> traps;        ///< It traps instead, since nobody would look at that.
};

struct HalfWords {
  enum Phase : std::uint32_t {
    idle,
    posted,   ///< The replay is past the call of a receive, and not yet at its wait.
    arrived,  ///< It is at the gate, or has only just passed it.
    running,  ///< The kernel says so before it clears the `signal`.
  };

  // The host sets these before it sets `is_bound`.
  Address stage = 0;
  Address partners_gate = 0;

  std::atomic<std::uint32_t> phase{idle};
  std::atomic<std::uint32_t> replays{0};  ///< Those that have ended.
};

struct ReplayArguments {
  static constexpr std::uint32_t threads = 512;
  static constexpr std::uint64_t scratch_bytes = 32;
  /// Bits of `parts`.
  static constexpr std::uint32_t begins = 1;
  static constexpr std::uint32_t copies = 2;
  static constexpr std::uint32_t ends = 4;

  Side own;
  std::uint64_t bytes = 0;
  Address words = 0;
  Address gate = 0;
  Address graph = 0;
  Address scratch = 0;     ///< Device memory of its own.
  std::uint32_t word = 0;  ///< The width of its accesses.
  std::uint32_t sends = 0;
  std::uint32_t parts = 0;
  std::uint32_t unused = 0;
};

}  // namespace peerlane::kernels
