#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>

#include "transfer/transports/chunk_pipeline.hpp"
#include "transfer/transports/ipc/threads.hpp"

namespace peerlane::transfer {

/// So much at the start of a relay is kept for small transfers.
inline constexpr std::uint64_t relay_small_bytes = 512 << 10;

/// A quarter of the rest, which keeps both ends busy.
inline std::uint64_t relay_chunk_bytes(std::uint64_t relay_bytes) {
  return (relay_bytes - relay_small_bytes) / 4;
}

/// The sending side of `ipc` on one connection. It gives what the receiver asks for, and copies
/// what cannot be exported to where that can pull it. Guarded by its peer's lock.
class Exporter {
 public:
  Exporter(Link& link, IpcThreads& threads) : link_(link), threads_(threads) {}

  void take_ask(const Frame& frame, std::string_view body);
  void take_drained(const Frame& frame, std::string_view body);
  /// For a send that is ready on both sides.
  void relay(PeerTransferPtr send);
  /// Starts the chunks that have room.
  void flush();
  void close();

 private:
  /// A part of a relay that chunks pass through, first in, first out.
  struct Track {
    struct Slot {
      Extent place;
      bool is_free = false;
    };

    [[nodiscard]] std::optional<std::uint64_t> find_room(std::uint64_t bytes) const;
    /// False if no slot begins there.
    bool free(std::uint64_t place);

    Extent places;  ///< Counted from the segment's start.
    std::deque<Slot> slots{};
    ChunkQueue<PeerTransfer> sends{};
  };
  struct Relay {
    explicit Relay(const std::shared_ptr<backend::Segment>& memory)
        : segment(memory),
          small{{0, relay_small_bytes}},
          large{{relay_small_bytes, memory->extent().size()}} {}

    std::shared_ptr<backend::Segment> segment;
    Track small;
    Track large;
  };
  /// What a job of the mapper's leaves.
  struct ExportReply {
    std::shared_ptr<backend::Segment> segment;
    backend::Export memory;
  };

  void give_device(const Frame& ask, const PeerTransfer& send, std::string_view receivers_gpu);
  void give_segment(const Frame& ask, const PeerTransfer& send);
  void give_relay(const Frame& ask, const PeerTransfer& send);
  /// Exports what `find` returns, off the lock; then calls `keep` under it, which may still throw.
  void export_later(const Frame& ask, std::string body,
                    std::function<std::shared_ptr<backend::Segment>()> find,
                    std::function<void(const ExportReply&)> keep);
  void refuse(const Frame& ask, const Failure& cause);
  void start_chunk(Relay& relay, Track& track, const PeerTransferPtr& send, std::uint64_t offset,
                   std::uint64_t bytes);

  Link& link_;
  IpcThreads& threads_;
  Session& session_ = link_.session;
  std::map<std::size_t, Relay> relays_;                          ///< By device.
  std::map<std::size_t, std::weak_ptr<backend::Segment>> made_;  ///< Its values are the mapper's.
  /// For each segment that it has given, what tells the peer to let go of it.
  std::map<std::uint64_t, std::shared_ptr<net::Done>> releases_;
  std::set<std::size_t> shared_gpus_;  ///< Devices whose GPU the receiver uses too.
  unsigned jobs_ = 0;
};

}  // namespace peerlane::transfer
