#include "memory/pool.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>
#include <vector>

namespace peerlane::memory {
namespace {

/// Of the slabs that `allocate_exactly` makes, which serve only their own size again.
constexpr int exact_class = 0;
constexpr int max_class = 64;
/// What every back end guarantees; a multiple of `slab_unit` starts on a page.
constexpr std::uint64_t natural_alignment = 256;
constexpr std::uint64_t max_small_slab = Pool::slab_unit / 2;
constexpr std::uint64_t no_limit = std::uint64_t{1} << 62;
/// A pool may grow to this whatever its peak: a few slabs are not worth the driver's calls.
constexpr std::uint64_t min_bound = 8 * Pool::slab_unit;

int size_class(std::uint64_t bytes) {
  return static_cast<int>(std::bit_width(std::max(bytes, Pool::slab_unit) - 1));
}

}  // namespace

Pool::Pool(const std::shared_ptr<backend::Context>& context, backend::Space space,
           std::uint64_t limit, std::uint64_t alignment, Backing backing,
           const std::shared_ptr<Registry>& registry)
    : Pool(context, space, limit, alignment, backing, registry,
           std::unique_ptr<Pool>(context->is_host() || backing >= Backing::plain
                                     ? nullptr
                                     : new Pool(context, space, no_limit, natural_alignment,
                                                Backing::virtual_memory, registry, nullptr))) {}

Pool::Pool(const std::shared_ptr<backend::Context>& context, backend::Space space,
           std::uint64_t limit, std::uint64_t alignment, Backing backing,
           const std::shared_ptr<Registry>& registry, std::unique_ptr<Pool> small_slabs)
    : source_(context, space, backing, registry),
      small_slabs_(std::move(small_slabs)),
      limit_(std::min(limit, no_limit)),
      alignment_(alignment) {}

Pool::~Pool() {
  idle_timer_.stop();
  for (const auto& [address, block] : blocks_) {
    if (address == usable(block.slab.extent).begin) free_slab(block.slab.extent);
  }
}

Slab Pool::make_slab(std::uint64_t bytes) {
  if (!small_slabs_ || bytes > max_small_slab) return source_.allocate(bytes);
  const Address start = small_slabs_->allocate(bytes);
  return start != 0 ? Slab{{start, start + bytes}} : Slab{};
}

void Pool::free_slab(Extent slab) noexcept {
  small_slabs_&& slab.size() <= max_small_slab ? small_slabs_->release(slab.begin)
                                               : source_.free(slab);
}

Pool::FreeKey Pool::key_of(Blocks::const_iterator block) {
  return {block->second.exact ? exact_class : size_class(block->second.slab.extent.size()),
          block->second.size, block->first};
}

// Best fit, but only in slabs of about the block's size: a small block that lives long must not
// keep a huge slab from going back.
Address Pool::allocate(std::uint64_t bytes) {
  if (bytes > limit_) return 0;
  std::unique_lock lock(mutex_);
  if (const Address block = reuse(bytes, size_class(bytes), size_class(bytes) + 2)) return block;
  return grow(lock, bytes, round_up(bytes, slab_unit), false);
}

Address Pool::allocate_reserved(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return bytes > limit_ ? 0 : reuse(bytes, size_class(bytes), size_class(bytes) + 2);
}

Address Pool::allocate_exactly(std::uint64_t bytes) {
  if (bytes > limit_) return 0;
  std::unique_lock lock(mutex_);
  if (const Address block = reuse(bytes, exact_class, exact_class, alignment_ - 1)) return block;
  return grow(
      lock, bytes,
      round_up(bytes, alignment_) + std::max(alignment_, natural_alignment) - natural_alignment,
      true);
}

Address Pool::squeeze_in(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return bytes > limit_ ? 0 : reuse(bytes, size_class(bytes), max_class);
}

Address Pool::reuse(std::uint64_t bytes, int first_class, int last_class,
                    std::uint64_t max_excess) {
  const std::uint64_t size = round_up(bytes, alignment_);
  for (int wanted = first_class; wanted <= last_class; ++wanted) {
    const auto found = free_.lower_bound(FreeKey{wanted, size, 0});
    if (found == free_.end() || std::get<0>(*found) != wanted) continue;
    if (std::get<1>(*found) - size > max_excess) continue;
    const auto block = blocks_.find(std::get<2>(*found));
    free_.erase(found);
    if (fills_slab(block)) --free_slabs_;
    return carve(block, bytes);
  }
  return 0;
}

/// Offers `chosen` each free slab, the longest idle first. Returns the bytes of those that it took,
/// for which it has let go of the lock.
template <class Chosen>
std::uint64_t Pool::give_back(Lock& lock, Chosen chosen) {
  if (free_slabs_ == 0) return 0;
  std::vector<Blocks::iterator> candidates;
  for (const FreeKey& key : free_) {
    if (const auto block = blocks_.find(std::get<2>(key)); fills_slab(block))
      candidates.push_back(block);
  }
  std::ranges::sort(candidates, {}, [](auto block) { return block->second.released_at; });
  std::vector<Extent> slabs;
  std::uint64_t bytes = 0;
  for (const auto block : candidates) {
    if (!chosen(block->second)) continue;
    const Extent slab = slabs.emplace_back(block->second.slab.extent);
    bytes += slab.size();
    usage_.reserved_bytes -= slab.size();
    --free_slabs_;
    free_.erase(key_of(block));
    blocks_.erase(block);
  }
  lock.unlock();
  for (const Extent slab : slabs) free_slab(slab);
  lock.lock();
  return bytes;
}

Address Pool::grow(Lock& lock, std::uint64_t bytes, std::uint64_t slab_size, bool exact) {
  const std::uint64_t in_use = usage_.bytes_in_use + bytes;
  if (in_use > peak_bytes_) evicted_bytes_ = 0;
  const std::uint64_t bound = std::max(2 * std::max(peak_bytes_, in_use), min_bound);
  const auto exceeds = [&](std::uint64_t size) { return usage_.reserved_bytes + slab_size > size; };
  const auto reuse_any = [&] {
    return exact ? reuse(bytes, exact_class, exact_class)
                 : reuse(bytes, size_class(bytes), max_class);
  };
  std::uint64_t size = slab_size;
  if (exceeds(bound)) {
    // So much turnover at one peak is a loop whose sizes do not all fit, and they have to share.
    if (const Address block = !exact && evicted_bytes_ > bound ? reuse_any() : 0) return block;
    bool holds_plain = false;
    evicted_bytes_ += give_back(lock, [&](const Block& block) {
      holds_plain |= block.slab.free_waits;
      // An eighth more than it must, so that many small slabs take few searches.
      return !block.slab.free_waits && exceeds(bound - bound / 8);
    });
    if (holds_plain && exceeds(bound)) {
      if (const Address block = reuse_any()) return block;
      size = std::bit_ceil(slab_size);
    }
  }
  size = std::min(size, limit_ - usage_.reserved_bytes);
  return exact && size < slab_size ? 0 : add_slab(lock, bytes, size, exact);
}

Address Pool::add_slab(Lock& lock, std::uint64_t bytes, std::uint64_t slab_size, bool exact) {
  const std::uint64_t slack =
      slab_size % slab_unit == 0 ? 0 : std::max(alignment_, natural_alignment) - natural_alignment;
  if (slab_size < bytes + slack) return 0;
  usage_.reserved_bytes += slab_size;  // Claimed first, so that two threads cannot pass the limit.
  lock.unlock();
  Slab slab;
  const Failure failure = attempt([&] { slab = make_slab(slab_size); });
  lock.lock();
  if (slab.extent.empty()) {
    usage_.reserved_bytes -= slab_size;
    if (failure) raise(failure);
    return 0;
  }
  const Extent whole = usable(slab.extent);
  return carve(blocks_.emplace(whole.begin, Block{whole.size(), slab, exact}).first, bytes);
}

Address Pool::carve(Blocks::iterator block, std::uint64_t bytes) {
  Block& whole = block->second;
  if (const std::uint64_t size = round_up(bytes, alignment_); whole.size > size && !whole.exact) {
    free_.insert(key_of(blocks_.emplace_hint(std::next(block), block->first + size,
                                             Block{whole.size - size, whole.slab})));
    whole.size = size;
  }
  whole.asked = bytes;
  ++usage_.allocations;
  usage_.bytes_in_use += bytes;
  peak_bytes_ = std::max(peak_bytes_, usage_.bytes_in_use);
  usage_.padding_bytes += whole.size - bytes;
  return block->first;
}

void Pool::release(Address block) noexcept {
  Lock lock(mutex_);
  auto freed = blocks_.find(block);
  --usage_.allocations;
  usage_.bytes_in_use -= freed->second.asked;
  usage_.padding_bytes -= freed->second.size - freed->second.asked;
  const auto joins = [&](Blocks::iterator other) {
    return other->second.asked == 0 && other->second.slab.extent == freed->second.slab.extent;
  };
  if (const auto next = std::next(freed); next != blocks_.end() && joins(next)) {
    free_.erase(key_of(next));
    freed->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (freed != blocks_.begin() && joins(std::prev(freed))) {
    const auto previous = std::prev(freed);
    free_.erase(key_of(previous));
    previous->second.size += freed->second.size;
    blocks_.erase(std::exchange(freed, previous));
  }
  freed->second.asked = 0;
  free_.insert(key_of(freed));
  if (!fills_slab(freed)) return;
  ++free_slabs_;
  freed->second.released_at = ++releases_;
  if (is_timing_ || freed->second.slab.free_waits) return;
  is_timing_ = true;
  idle_before_ = releases_;
  lock.unlock();
  if (idle_timer_.start()) return;
  lock.lock();
  is_timing_ = false;
}

bool Pool::give_back_idle() noexcept {
  Lock lock(mutex_);
  const std::uint64_t before = std::exchange(idle_before_, releases_);
  const auto is_idle = [&](const Block& block) {
    return !block.slab.free_waits && block.released_at <= before;
  };
  if (give_back(lock, is_idle) > 0) forget_peak();
  is_timing_ = releases_ != before;
  return is_timing_;
}

void Pool::forget_peak() noexcept {
  peak_bytes_ = usage_.bytes_in_use;
  evicted_bytes_ = 0;
}

void Pool::trim() noexcept {
  idle_timer_.stop();
  Lock lock(mutex_);
  is_timing_ = false;
  forget_peak();
  give_back(lock, [](const Block&) { return true; });
  lock.unlock();
  if (small_slabs_) small_slabs_->trim();
}

void Pool::shed() noexcept {
  Lock lock(mutex_);
  give_back(lock, [](const Block& block) { return !block.slab.free_waits; });
}

Extent Pool::block_at(Address address) const {
  const std::lock_guard lock(mutex_);
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return {};
  const auto& [start, block] = *std::prev(next);
  return block.asked != 0 && address < start + block.size ? Extent{start, start + block.size}
                                                          : Extent{};
}

PoolUsage Pool::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

}  // namespace peerlane::memory
