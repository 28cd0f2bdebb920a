#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/command.hpp"

namespace peerlane::scheduler {

struct Operation;

using device::Fences;
using device::Work;

/// What the scheduler knows of one of a server's streams.
struct Lane {
  std::size_t index = 0;
  std::uint64_t entered = 0;
  std::uint64_t unfinished = 0;
  const Operation* last = nullptr;
  // Of a side lane, since it was last idle:
  std::uint32_t work = Work::mixed;
  Fences awaited;
};

/// Chooses streams so that no operation is stuck behind a wait that is not its own. Pure.
///
/// A home lane takes only work that needs no fence. Work that does goes on a side lane, where it
/// follows only work that it depends on, or work of its own sort whose waits it would make anyway.
class Lanes {
 public:
  /// Few, because a GPU's busy streams share 8 hardware queues by default.
  static constexpr std::size_t side_lanes = 4;

  static std::size_t count(std::size_t device_count) noexcept {
    return Work::copy + device_count + side_lanes;
  }

  explicit Lanes(std::size_t lane_count);

  Lane& home(std::uint32_t work) noexcept { return lanes_[work]; }
  [[nodiscard]] bool is_side_lane(const Lane* lane) const noexcept;

  /// Null if each might delay the operation, which must then wait on the host.
  Lane* find_side_lane(std::uint32_t work, const Fences& waits);

  /// Puts an operation at the end of `lane`, and drops the `waits` that the lane has made already.
  static void enter(Lane& lane, const Operation* operation, std::uint32_t work, Fences& waits);
  static void leave(Lane& lane, const Operation* operation) noexcept;

 private:
  std::vector<Lane> lanes_;
};

}  // namespace peerlane::scheduler
