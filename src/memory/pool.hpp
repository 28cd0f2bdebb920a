#pragma once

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
  static constexpr std::uint64_t alignment = 256;
  static constexpr std::uint64_t slab_unit = std::uint64_t{2} << 20;

  struct Usage {
    std::uint64_t in_use = 0;
    std::uint64_t reserved = 0;
  };

  Pool(std::shared_ptr<backend::Context> context, backend::Space space, std::uint64_t limit);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// A block of at least `bytes` (not 0), or 0 if neither the slabs nor the limit and the device
  /// have room.
  [[nodiscard]] Address allocate(std::uint64_t bytes);
  /// The last resort: from any slab that has room, however large.
  [[nodiscard]] Address squeeze_in(std::uint64_t bytes);
  void release(Address block) noexcept;

  /// Gives wholly free slabs back to the device. May wait for running kernels.
  void trim() noexcept;

  /// The live block that holds `address`, or an empty extent.
  [[nodiscard]] Extent block_at(Address address) const;
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] std::uint64_t limit() const noexcept { return limit_; }

 private:
  struct Block {
    std::uint64_t size = 0;
    Extent slab;
    bool free = false;
  };
  using Blocks = CachedMap<Address, Block>;
  /// The size class of the slab, then the block's size and address.
  using FreeKey = std::tuple<int, std::uint64_t, Address>;

  static FreeKey key_of(Blocks::const_iterator block);
  Address reuse(std::uint64_t size, int larger_classes);
  Address carve(Blocks::iterator block, std::uint64_t size);

  const std::shared_ptr<backend::Context> context_;
  const backend::Space space_;
  const std::uint64_t limit_;

  mutable SpinMutex mutex_;  ///< Never held across a driver call.
  Blocks blocks_;
  CachedSet<FreeKey> free_;
  Usage usage_;
};

}  // namespace peerlane::memory
