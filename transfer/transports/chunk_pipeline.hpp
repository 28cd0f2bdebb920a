#pragma once

#include <array>
#include <deque>
#include <map>

#include "transfer/peer/transport.hpp"
#include "transfer/transports/chunk_queue.hpp"
#include "transfer/transports/staging.hpp"

namespace peerlane::transfer {

/// A part of a transfer, in staging memory.
struct Chunk {
  [[nodiscard]] Extent extent() const noexcept {
    return {address_of(memory.get()), address_of(memory.get()) + frame.length};
  }

  Frame frame;            ///< With its transfer's serial, its offset as `first`, and its length.
  bool is_small = false;  ///< Of a transfer that does not queue behind large ones.
  bool on_device = false;
  std::shared_ptr<std::byte> memory{};
};

/// Copies between the half's view at `offset` and `staged`, which is memory of its device or else
/// pinned. It ends as `Link::tracked` says.
void copy_chunk(Link& link, const PeerTransferPtr& half, std::uint64_t offset, Extent staged,
                bool on_device, std::function<void()> then);

/// Returns the size of the receive's chunk at `offset`. Throws `peer_lost` if none begins there, or
/// it has come before.
std::uint64_t note_arrival(PeerTransfer& receive, std::uint64_t offset, std::uint64_t chunk_bytes);

/// Counts a chunk that is in place. True for the last, unless the receive is over.
inline bool completes(PeerTransfer& receive) {
  return receive.session != nullptr && ++receive.chunks == receive.arrived.size();
}

/// Cuts one connection's transfers into chunks, and copies those between views and staging memory,
/// within `limits.staging_bytes`. So no wire ever holds a user's memory, and a half can end without
/// waiting for its peer. Guarded by its peer's lock.
class ChunkPipeline {
 public:
  /// What carries the chunks of a route.
  class Wire {
   public:
    /// Whether a half's chunks are better staged in its GPU's memory than in pinned memory.
    [[nodiscard]] virtual bool stages_on_device(const PeerTransfer& /*half*/) const {
      return false;
    }
    /// It calls `written` once it no longer needs the chunk's memory.
    virtual void send(const Chunk& chunk, std::function<void()> written) = 0;

   protected:
    ~Wire() = default;
  };
  using Then = std::function<void(const Chunk&)>;

  static std::uint64_t chunk_bytes(const Limits& limits) noexcept;

  ChunkPipeline(Link& link, Staging& staging);

  [[nodiscard]] bool is_small(std::uint64_t bytes) const noexcept {
    return bytes <= std::min<std::uint64_t>(link_.terms.chunk_bytes, 64 << 10);
  }

  void add(PeerTransferPtr send, Wire& wire);
  /// Starts the chunks of sends that have room.
  void flush();

  /// For a chunk that is on its way here: once there is room, gives it memory and calls `fetch`.
  /// Room comes from copies to a device, which wait for no peer. Throws if it is too large.
  void expect(Chunk chunk, Then fetch);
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

  Queues& queues(bool is_small) noexcept { return queues_[is_small ? 0 : 1]; }
  void start_chunk(const PeerTransferPtr& send, Chunk chunk);
  void fetch_expected(Queues& waiting);
  /// Calls `then(chunk, failure)` now, or once the driver has given the memory or refused it.
  template <class Take>
  void give_memory(Chunk chunk, Take then);

  Link& link_;
  Staging& staging_;
  std::array<Queues, 2> queues_;
  std::map<Route, Wire*> wires_;
};

}  // namespace peerlane::transfer
