#pragma once

#include <deque>
#include <map>
#include <memory>

#include "transfer/transports/chunk_pipeline.hpp"

namespace peerlane::transfer {

/// Copies between the half's view, from `offset`, and memory that both ends map. If the half's
/// route goes through the host, that is host memory.
void copy_shared(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Selection shared,
                 bool is_across, std::function<void()> then);

/// The sending side of one connection's relays. A relay is a buffer that both ends reach, for the
/// transfers that can be neither mapped nor staged whole. The early side owns it, but it is always
/// the sender that fills its slots, and the receiver that drains them. Guarded by its peer's lock.
class Relays {
 public:
  /// So much at the start of a relay is kept for small transfers.
  static constexpr std::uint64_t small_bytes = 512 << 10;

  /// A quarter of the rest, which keeps both ends busy. Two processes that share a GPU cannot be,
  /// and each switch between them takes long, so for them it is all. Throws `peer_lost` if there is
  /// none.
  static std::uint64_t chunk_bytes(Extent relay, bool shares_gpu);
  /// Names a relay on the wire: its owner's device, whether that is the receiver, and whether it
  /// is shared host memory.
  static std::uint64_t id_of(std::size_t device, bool pushes, bool on_host = false) {
    return device | (pushes ? 256U : 0U) | (on_host ? host_bit : 0U);
  }
  static constexpr std::uint64_t host_bit = 512;
  /// In an ask only: no GPU will touch the asker's mapping.
  static constexpr std::uint64_t unpinned_bit = 1024;

  explicit Relays(Link& link) : link_(link) {}

  /// For a send that is ready on both sides. `memory` is the relay as its device sees it.
  void add(PeerTransferPtr send, std::shared_ptr<const backend::Mapping> memory, bool is_across,
           bool shares_gpu);
  void take_drained(const Frame& frame, std::string_view body);
  /// Starts the chunks that have room.
  void flush();
  void close() { relays_.clear(); }

 private:
  struct Send {
    PeerTransferPtr half;
    std::shared_ptr<const backend::Mapping> memory;
    bool is_across;
    bool shares_gpu;
    // For `ChunkQueue`.
    const Selection& view = half->view;
    const std::atomic<bool>& is_over = half->is_over;
  };
  /// A part of a relay that chunks pass through, first in, first out.
  struct Track {
    struct Slot {
      Extent place;
      bool is_free = false;
    };

    [[nodiscard]] std::optional<std::uint64_t> find_room(std::uint64_t bytes) const;
    /// False if no slot begins there.
    bool free(std::uint64_t place);

    Extent places;  ///< Counted from the relay's start.
    std::deque<Slot> slots{};
    ChunkQueue<Send> sends{};
  };
  struct Relay {
    explicit Relay(std::uint64_t bytes) : small{{0, small_bytes}}, large{{small_bytes, bytes}} {}

    Track small;
    Track large;
  };

  void start_chunk(Track& track, const std::shared_ptr<Send>& send, std::uint64_t offset,
                   std::uint64_t bytes);

  Link& link_;
  std::map<std::uint64_t, Relay> relays_;  ///< By id.
};

}  // namespace peerlane::transfer
