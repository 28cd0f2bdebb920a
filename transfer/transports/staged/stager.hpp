#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/ownership.hpp"
#include "device/device_server.hpp"
#include "transfer/transports/chunk_queue.hpp"

namespace peerlane::transfer {

/// The `staged` route: moves bytes in chunks through the pinned slots of one device, its home,
/// so that a chunk's download overlaps the uploads before it.
///
/// It is given only moves that wait for nothing, so a slot is never held by a copy that cannot run.
/// Its state is confined to the home's thread.
class Stager {
 public:
  /// Memory of a device or, without a server, host memory.
  struct Place {
    device::DeviceServer* server = nullptr;
    Selection view;
    bool is_staging = false;  ///< It is one run of pinned memory, so a device needs no slot for it.
  };
  struct Part {
    Place from;
    Place to;
  };

  static constexpr std::uint64_t min_bytes = 4096;

  Stager(device::DeviceServer& home, const std::shared_ptr<backend::Context>& context,
         std::uint64_t limit_bytes);

  /// Any thread. Once no chunk is under way, calls `done` as a server calls that of a `Move`.
  void move(std::vector<Part> parts, device::Done done,
            const std::atomic<bool>* is_abandoned = nullptr);
  /// Any thread. Frees the idle slots, which may wait for running kernels.
  void trim() noexcept { slots_.trim(); }

 private:
  struct Outcome;
  struct Move {
    Part part;
    std::shared_ptr<Outcome> outcome;
    Selection view = part.from.view;
    bool is_over = false;
  };
  using MovePtr = std::shared_ptr<Move>;

  void pump();
  void copy(const Move& move, device::Direction direction, std::uint64_t offset, Extent slot,
            device::Done done);
  /// What ends a chunk, on any thread. `slot` may be 0.
  device::Done finisher(MovePtr move, Address slot);

  OwningThread thread_;
  device::DeviceServer& home_;
  const std::uint64_t slot_bytes_;
  memory::Pool slots_;
  ChunkQueue<Move> waiting_;
};

}  // namespace peerlane::transfer
