#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/backend.hpp"

namespace peerlane::scheduler {

struct Operation;

using Fences = boost::container::small_vector<backend::FencePtr, 2>;

/// A sort of work, and the index of its home lane. Copies to device `n` are `Work::copy + n`.
struct Work {
  enum : std::uint32_t { compute, upload, download, copy, mixed = ~std::uint32_t{0} };
};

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
/// follows only work that it depends on, or like work that waits for no more than it does.
class Lanes {
 public:
  /// Few, because a GPU's busy streams share 8 hardware queues by default.
  static constexpr std::size_t side_lanes = 4;

  explicit Lanes(std::size_t device_count);

  [[nodiscard]] std::size_t size() const noexcept { return lanes_.size(); }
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
