#pragma once

#include <peerlane/memory.hpp>

#include <cstdint>
#include <memory>
#include <mutex>
#include <tuple>

#include "backend/backend.hpp"
#include "base/extent.hpp"
#include "base/node_cache.hpp"
#include "base/spin.hpp"

namespace peerlane::memory {

/// Carves blocks out of slabs of one context's memory. Thread-safe.
///
/// A block must come back only once no device uses it; so it is reusable at once, on any stream.
/// `release` never enters the driver, whose `free` waits for running kernels.
class Pool {
 public:
  static constexpr std::uint64_t slab_unit = std::uint64_t{2} << 20;

  /// If it `exports`, its slabs are the context's segments wherever they can be.
  Pool(std::shared_ptr<backend::Context> context, backend::Space space, std::uint64_t limit,
       std::uint64_t alignment, bool exports = false);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// A block of at least `bytes` (not 0), or 0 if neither the slabs nor the limit and the device
  /// have room.
  [[nodiscard]] Address allocate(std::uint64_t bytes);
  /// The same, as a slab of its own, of just that size.
  [[nodiscard]] Address allocate_exactly(std::uint64_t bytes);
  /// The last resort: from any slab that has room, however large.
  [[nodiscard]] Address squeeze_in(std::uint64_t bytes);
  void release(Address block) noexcept;

  /// Gives wholly free slabs back to the device. May wait for running kernels.
  void trim() noexcept;

  /// The live block that holds `address`, or an empty extent.
  [[nodiscard]] Extent block_at(Address address) const;
  [[nodiscard]] PoolUsage usage() const;
  [[nodiscard]] std::uint64_t limit() const noexcept { return limit_; }

 private:
  struct Block {
    std::uint64_t size = 0;
    Extent slab;
    bool exact = false;
    std::uint64_t asked = 0;  ///< 0 while it is free.
  };
  using Blocks = CachedMap<Address, Block>;
  /// The size class of the slab, then the block's size and address.
  using FreeKey = std::tuple<int, std::uint64_t, Address>;

  static FreeKey key_of(Blocks::const_iterator block);
  Address reuse(std::uint64_t bytes, int first_class, int last_class);
  Address grow(std::unique_lock<SpinMutex>& lock, std::uint64_t bytes, std::uint64_t slab_size,
               bool exact);
  Address make_slab(std::uint64_t bytes);
  void free_slab(Extent slab) noexcept;
  Address carve(Blocks::iterator block, std::uint64_t bytes);
  [[nodiscard]] Extent usable(Extent slab) const {
    return {round_up(slab.begin, alignment_), slab.end};
  }

  const std::shared_ptr<backend::Context> context_;
  const backend::Space space_;
  const std::uint64_t limit_;
  const std::uint64_t alignment_;
  const bool exports_;
  std::atomic_flag was_refused_;

  mutable SpinMutex mutex_;  ///< Never held across a driver call.
  Blocks blocks_;
  CachedSet<FreeKey> free_;
  PoolUsage usage_;
};

}  // namespace peerlane::memory
