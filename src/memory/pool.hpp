#pragma once

#include <peerlane/memory.hpp>

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "backend/backend.hpp"
#include "base/extent.hpp"
#include "base/node_cache.hpp"
#include "base/spin.hpp"
#include "memory/periodic_task.hpp"
#include "memory/slab_source.hpp"

namespace peerlane::memory {

/// Carves blocks out of slabs of one context's memory. Thread-safe.
///
/// A block must come back only once no device uses it; so it is reusable at once, on any stream.
/// `release` never enters the driver.
///
/// Free slabs go back to the device by themselves: before the pool would grow past twice its peak
/// in use, and when they have been idle. That never waits for a kernel, so a GPU's plain slabs stay
/// until `trim`; past that bound, the sizes of new ones are rounded up to powers of two instead.
class Pool {
 public:
  static constexpr std::uint64_t slab_unit = std::uint64_t{2} << 20;

  /// A free slab goes back after one to two times this.
  static constexpr std::chrono::seconds idle_timeout{2};

  Pool(const std::shared_ptr<backend::Context>& context, backend::Space space, std::uint64_t limit,
       std::uint64_t alignment, Backing backing = Backing::virtual_memory,
       const std::shared_ptr<Registry>& registry = std::make_shared<Registry>());
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// A block of at least `bytes` (not 0), or 0 if neither the slabs nor the limit and the device
  /// have room.
  [[nodiscard]] Address allocate(std::uint64_t bytes);
  /// The same from the slabs that it has, and so with no call of the driver's.
  [[nodiscard]] Address allocate_reserved(std::uint64_t bytes);
  /// As `allocate`, as a slab of its own, of just that size.
  [[nodiscard]] Address allocate_exactly(std::uint64_t bytes);
  /// The last resort: from any slab that has room, however large.
  [[nodiscard]] Address squeeze_in(std::uint64_t bytes);
  void release(Address block) noexcept;

  /// Gives all free slabs back to the device, and ends the pool's thread. May wait for running
  /// kernels.
  void trim() noexcept;

  /// Gives back the free slabs whose end waits for no kernel.
  void shed() noexcept;

  /// The live block that holds `address`, or an empty extent.
  [[nodiscard]] Extent block_at(Address address) const;
  [[nodiscard]] PoolUsage usage() const;
  [[nodiscard]] std::uint64_t limit() const noexcept { return limit_; }
  /// The one that knows its slabs.
  [[nodiscard]] Registry& registry() const noexcept { return source_.registry(); }

 private:
  struct Block {
    std::uint64_t size = 0;
    Slab slab;
    bool exact = false;
    std::uint64_t asked = 0;        ///< 0 while it is free.
    std::uint64_t released_at = 0;  ///< A value of `releases_`.
  };
  using Blocks = CachedMap<Address, Block>;
  /// The size class of the slab, then the block's size and address.
  using FreeKey = std::tuple<int, std::uint64_t, Address>;

  using Lock = std::unique_lock<SpinMutex>;

  Pool(const std::shared_ptr<backend::Context>& context, backend::Space space, std::uint64_t limit,
       std::uint64_t alignment, Backing backing, const std::shared_ptr<Registry>& registry,
       std::unique_ptr<Pool> small_slabs);

  static FreeKey key_of(Blocks::const_iterator block);
  Address reuse(std::uint64_t bytes, int first_class, int last_class,
                std::uint64_t max_excess = ~std::uint64_t{0});
  Address grow(Lock& lock, std::uint64_t bytes, std::uint64_t slab_size, bool exact);
  Address add_slab(Lock& lock, std::uint64_t bytes, std::uint64_t slab_size, bool exact);
  Address carve(Blocks::iterator block, std::uint64_t bytes);
  template <class Chosen>
  std::uint64_t give_back(Lock& lock, Chosen chosen);
  bool give_back_idle() noexcept;
  void forget_peak() noexcept;
  Slab make_slab(std::uint64_t bytes);
  void free_slab(Extent slab) noexcept;
  [[nodiscard]] bool fills_slab(Blocks::const_iterator block) const {
    const Extent slab = block->second.slab.extent;
    return block->first + block->second.size == slab.end && block->first - slab.begin < alignment_;
  }
  [[nodiscard]] Extent usable(Extent slab) const {
    return {round_up(slab.begin, alignment_), slab.end};
  }

  SlabSource source_;
  /// Holds the slabs that are too small to be a GPU's virtual memory. Null where none is wanted.
  const std::unique_ptr<Pool> small_slabs_;
  const std::uint64_t limit_;
  const std::uint64_t alignment_;

  mutable SpinMutex mutex_;  ///< Never held across a driver call.
  Blocks blocks_;
  CachedSet<FreeKey> free_;
  PoolUsage usage_;
  std::uint64_t free_slabs_ = 0;
  std::uint64_t peak_bytes_ = 0;     ///< In use, since the pool was last trimmed or idle.
  std::uint64_t evicted_bytes_ = 0;  ///< Given back to make room, since the peak last rose.
  std::uint64_t releases_ = 0;       ///< Its clock, which costs less than a real one.
  std::uint64_t idle_before_ = 0;    ///< `releases_` when the current `idle_timeout` began.
  bool is_timing_ = false;

  PeriodicTask idle_timer_{"pl-pool", idle_timeout, [this] { return give_back_idle(); }};
};

}  // namespace peerlane::memory
