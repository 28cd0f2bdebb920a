#pragma once

#include <cstdint>
#include <limits>

namespace peerlane {

/// The bounds on what a runtime holds.
///
/// At a queue limit the caller is slowed while work is draining. Where none is, the operation fails
/// through its future with `resource_limit`.
struct Limits {
  /// Queue limit: unfinished operations. A half whose partner already waits is always admitted.
  std::uint64_t pending_operations = 1'000'000;
  /// Queue limit: bytes that unfinished writes have taken. A lone write may be larger.
  std::uint64_t pending_write_bytes = std::uint64_t{4} << 30;
  /// Records of halves that failed unpaired, one for each run of like failures of one id. They
  /// count against the runtime, or the node's client, that posted them. At this limit, its new ids
  /// throw `resource_limit`.
  std::uint64_t failed_turns = 1'000'000;
  /// What each device's pool may reserve; at most the device's memory.
  std::uint64_t device_pool_bytes = std::numeric_limits<std::uint64_t>::max();
  /// Pinned memory of each device for pinned buffers, reads and writes. A read or write that does
  /// not fit is staged.
  std::uint64_t pinned_pool_bytes = std::uint64_t{1} << 30;
  /// Pinned memory of each device for the `staged` route, and for each peer; and as much device
  /// memory for each peer that needs it, or eight times that for one on the same GPU. Transfers
  /// with peers that are staged whole take up to eight times as much. At least 4 KiB.
  std::uint64_t staging_bytes = std::uint64_t{32} << 20;
  /// Queue limit: conflicts among unfinished operations. A kernel that reads a whole pool has one
  /// with each queued write of a part of it.
  std::uint64_t pending_conflicts = 8'000'000;
  /// The disk cache of compiled kernels; 0 turns it off.
  std::uint64_t kernel_cache_bytes = std::uint64_t{1} << 30;
  /// Pieces that a view lists: the indices of `blocks`, the runs of `concat`, and those of a
  /// `strided` view whose dimensions interleave. Past it, the call throws. It also bounds the
  /// driver's copies for one operation.
  std::uint64_t view_pieces = std::uint64_t{1} << 22;
  /// The multiprocessors that each device's copy kernels may take. With 0 there are no such
  /// kernels.
  std::uint64_t copy_sms = std::numeric_limits<std::uint64_t>::max();
  /// Each GPU's pinned memory for the tables of live views, past which an operation fails with
  /// `out_of_memory`; and as much of its own memory, for copies of them and for packing.
  std::uint64_t view_table_bytes = std::uint64_t{1} << 30;
  /// Peers that are known. A lost one that was never added makes room; if there is none, `add_peer`
  /// throws and callers are turned away.
  std::uint64_t peers = 1024;
  /// Of the messages of one peer, or one client of a node, that wait to be received; and of those
  /// on their way to one peer. Past it a `send_message` fails with `resource_limit`, and so does
  /// the receive that would have got it.
  std::uint64_t message_bytes = std::uint64_t{64} << 20;
  /// The TCP connections for bulk data that it opens to a peer, beside the one for all else; 1
  /// to 16.
  std::uint64_t peer_connections = 4;
  /// Slabs of each peer's memory that stay mapped for `ipc`. With 0 there is no such route, no
  /// peer can map this runtime's memory, and the pools are plain memory.
  std::uint64_t ipc_mappings = 4096;
  /// Buffers that are held by `Runtime::keep`, and as many by `expose`. They throw past it.
  std::uint64_t kept_buffers = 65536;
};

}  // namespace peerlane
