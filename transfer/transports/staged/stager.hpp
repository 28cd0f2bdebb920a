#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "base/ownership.hpp"
#include "device/device_server.hpp"

namespace peerlane::transfer {

/// The `staged` route: moves bytes in chunks through the pinned slots of one device, its home,
/// so that a chunk's download overlaps the uploads before it.
///
/// It is given only moves that wait for nothing, so a slot is never held by a copy that cannot run.
/// Moves take slots in turn, so a large one does not hold up a small one. Its state is confined to
/// the home's thread.
class Stager {
 public:
  /// Memory of a device or, without an endpoint, host memory.
  struct Place {
    device::DeviceServer* server = nullptr;
    Selection view;
  };

  static constexpr std::uint64_t min_bytes = 4096;

  Stager(device::DeviceServer& home, std::uint64_t limit_bytes);
  Stager(const Stager&) = delete;
  Stager& operator=(const Stager&) = delete;
  ~Stager() { free_slots(); }

  /// Any thread. Calls `done` on the home's thread, once no chunk is under way.
  void move(Place from, Place to, device::Done done);

  /// Only after the home's thread has ended.
  void free_slots() noexcept;

 private:
  struct Move {
    Place from;
    Place to;
    std::uint64_t bytes = 0;
    device::Done done;
    std::uint64_t started = 0;
    unsigned chunks_under_way = 0;
    Failure failure{};
  };
  struct Chunk {
    std::shared_ptr<Move> move;
    std::uint64_t offset = 0;
    Extent slot;
  };

  void pump();
  Address take_slot();
  void fill(const Chunk& chunk);
  void drain(const Chunk& chunk);
  void finish(const Chunk& chunk, const Failure& failure);
  void copy(const Place& place, device::Direction direction, const Chunk& chunk, device::Done done);

  OwningThread thread_;
  device::DeviceServer& home_;
  const std::uint64_t slot_bytes_;
  const std::uint64_t slot_limit_;
  std::uint64_t slot_count_ = 0;
  std::vector<Address> free_;
  std::deque<std::shared_ptr<Move>> waiting_;  ///< Those with chunks still to start.
};

}  // namespace peerlane::transfer
