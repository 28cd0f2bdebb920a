// How a transfer is cut into chunks, whatever carries them. An empty one has one empty chunk.
#pragma once

#include <algorithm>
#include <deque>

#include "transfer/peer/frame.hpp"
#include "transfer/peer/peer_transfer.hpp"

namespace peerlane::transfer {

/// The bytes of the chunk that begins at `offset`.
inline std::uint64_t chunk_at(const PeerTransfer& half, std::uint64_t offset,
                              std::uint64_t chunk_bytes) {
  return std::min(chunk_bytes, half.view.size() - offset);
}

/// Gives each of `sends` a chunk, and then the next, while `has_room(bytes)`; `start(send, offset,
/// bytes)` begins one.
template <class HasRoom, class Start>
void round_robin(std::deque<PeerTransferPtr>& sends, std::uint64_t chunk_bytes, HasRoom has_room,
                 Start start) {
  while (!sends.empty()) {
    const PeerTransferPtr send = sends.front();
    const std::uint64_t offset = send->chunks * chunk_bytes;
    const std::uint64_t bytes = chunk_at(*send, offset, chunk_bytes);
    if (send->session != nullptr && !has_room(bytes)) return;
    sends.pop_front();
    if (send->session == nullptr) continue;
    ++send->chunks;
    if (offset + bytes < send->view.size()) sends.push_back(send);
    start(send, offset, bytes);
  }
}

/// Throws `peer_lost` unless that is a chunk of the receive, and the first time that it has come.
inline void note_arrival(PeerTransfer& receive, std::uint64_t offset, std::uint64_t bytes,
                         std::uint64_t chunk_bytes) {
  const std::uint64_t size = receive.view.size();
  const std::uint64_t index = offset / chunk_bytes;
  if (receive.arrived.empty()) receive.arrived.resize(size == 0 ? 1 : (size - 1) / chunk_bytes + 1);
  require_frame(offset % chunk_bytes == 0 && index < receive.arrived.size() &&
                    !receive.arrived[index] && bytes == chunk_at(receive, offset, chunk_bytes),
                "{} bytes at {} of a transfer of {}", bytes, offset, size);
  receive.arrived[index] = true;
}

/// Counts a chunk that is in place. True for the last, unless the receive is over.
inline bool completes(PeerTransfer& receive) {
  return receive.session != nullptr && ++receive.chunks == receive.arrived.size();
}

}  // namespace peerlane::transfer
