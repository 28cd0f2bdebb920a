#pragma once

#include <array>
#include <deque>
#include <map>

#include "transfer/peer/transport.hpp"
#include "transfer/transports/chunk_queue.hpp"
#include "transfer/transports/stage.hpp"
#include "transfer/transports/staging.hpp"

namespace peerlane::transfer {

/// A part of a transfer, in pinned staging memory.
struct Chunk {
  [[nodiscard]] Extent extent() const noexcept {
    return {address_of(memory.get()), address_of(memory.get()) + frame.length};
  }

  Frame frame;               ///< With its transfer's serial, its offset as `first`, and its length.
  bool is_small = false;     ///< Of a transfer that does not queue behind large ones.
  bool is_in_stage = false;  ///< Its memory is a part of its half's stage.
  std::shared_ptr<std::byte> memory{};
};

/// Returns the size of the receive's chunk at `offset`. Throws `peer_lost` if none begins there, or
/// it has come before.
std::uint64_t note_arrival(PeerTransfer& receive, std::uint64_t offset, std::uint64_t chunk_bytes);

/// Counts a chunk that is in place. True for the last, unless the receive is over.
inline bool completes(PeerTransfer& receive) {
  return receive.session != nullptr && ++receive.chunks == receive.arrived.size();
}

/// Cuts one connection's transfers into chunks, and copies those between views and staging memory,
/// within `limits.staging_bytes`. So no wire ever holds a user's memory, and a half can end without
/// waiting for its peer. The chunks of a half with a pinned stage lie there. Guarded by its peer's
/// lock.
class ChunkPipeline {
 public:
  /// What carries the chunks of a route.
  class Wire {
   public:
    /// It calls `written` once it no longer needs the chunk's memory.
    virtual void send(const Chunk& chunk, std::function<void()> written) = 0;

   protected:
    ~Wire() = default;
  };
  using Then = std::function<void(const Chunk&)>;

  static std::uint64_t chunk_bytes(const Limits& limits) noexcept;

  ChunkPipeline(Link& link, Staging& staging);

  [[nodiscard]] bool is_small(std::uint64_t bytes) const noexcept {
    return bytes <= std::min(link_.terms.chunk_bytes, device::max_small_bytes);
  }

  /// Within a half's call, and under no lock: gives it a pinned stage, or else makes sure that its
  /// chunks will need no call of the driver's for their memory.
  void prepare(PeerTransfer& half);

  void add(PeerTransferPtr send, Wire& wire);
  /// Starts the chunks of sends that have room.
  void flush();

  /// For a chunk that is on its way here: once there is room, gives it memory and calls `fetch`.
  /// Room comes from copies to a device, which wait for no peer. Throws if it is too large.
  void expect(Chunk chunk, Route route, Then fetch);
  /// Copies a fetched chunk into place. After the last, it calls that of the session's `Receives`.
  void land(const Chunk& chunk, Route route, void (Receives::*complete)(PeerTransfer&));

  void close();

 private:
  /// Staging memory for one direction. It always allows one chunk.
  struct Budget {
    [[nodiscard]] bool allows(std::uint64_t bytes) const noexcept {
      return used == 0 || used + bytes <= max;
    }

    std::uint64_t max = 0;
    std::uint64_t used = 0;
  };
  /// Of small transfers, or of large ones.
  struct Queues {
    Budget in;
    Budget out;
    ChunkQueue<PeerTransfer> sends;
    std::deque<std::pair<Chunk, Then>> expected;
  };

  using Given = std::function<void(const Chunk&, const Failure&)>;
  /// Memory for the chunks of one direction.
  struct Supply {
    /// For when the pool has none, and the driver may be slow to give more. Each is lent as a
    /// whole.
    std::vector<std::shared_ptr<std::byte>> reserve;
    std::deque<std::pair<Chunk, Given>> waiting;
    bool is_growing = false;
  };

  Queues& queues(bool is_small) noexcept { return queues_[is_small ? 0 : 1]; }
  void start_chunk(const PeerTransferPtr& send, Chunk chunk);
  void fetch_expected(Queues& waiting);
  /// Calls `then(chunk, failure)` now, or once the driver has given the memory or refused it.
  void give_memory(Supply& supply, Chunk chunk, Given then);
  void feed(Supply& supply);
  std::shared_ptr<std::byte> borrow(Supply& supply);
  void grow(Supply& supply);
  /// Throws `peer_lost` unless the receive lacks just such a chunk.
  void take_note(PeerTransfer& receive, const Chunk& chunk) const;
  /// For a chunk that has come into its receive's stage.
  void note_staged(const PeerTransferPtr& receive, std::uint64_t offset);

  Link& link_;
  Staging& staging_;
  std::array<Queues, 2> queues_;
  Supply outbound_;
  Supply inbound_;
  /// Has the connection flushed soon, from any thread. Null once this is closed.
  std::shared_ptr<std::function<void()>> flush_soon_;
  std::map<Route, Wire*> wires_;
};

}  // namespace peerlane::transfer
