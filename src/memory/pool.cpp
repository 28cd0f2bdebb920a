#include "memory/pool.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <thread>
#include <utility>
#include <vector>

#include "base/log.hpp"

namespace peerlane::memory {
namespace {

/// Of the slabs that `allocate_exactly` makes, which serve only their own size again.
constexpr int exact_class = 0;
/// What every back end guarantees; a multiple of `slab_unit` starts on a page.
constexpr std::uint64_t natural_alignment = 256;

int size_class(std::uint64_t bytes) {
  return static_cast<int>(std::bit_width(std::max(bytes, Pool::slab_unit) - 1));
}

}  // namespace

Pool::Pool(std::shared_ptr<backend::Context> context, backend::Space space, std::uint64_t limit,
           std::uint64_t alignment, bool exports)
    : context_(std::move(context)),
      space_(space),
      limit_(std::min(limit, std::uint64_t{1} << 62)),
      alignment_(alignment),
      exports_(exports) {}

Pool::~Pool() {
  for (const auto& [address, block] : blocks_) {
    if (address == usable(block.slab).begin) free_slab(block.slab);
  }
}

Address Pool::make_slab(std::uint64_t bytes) {
  if (!exports_) return context_->allocate(space_, bytes);
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    std::shared_ptr<backend::Segment> segment;
    // Whatever is wrong, the plain allocation either works or says it.
    const Failure refusal = attempt([&] { segment = context_->make_segment(bytes); });
    if (segment) {
      context_->segments.add(segment);
      return segment->extent().begin;
    }
    const bool is_full = refusal && refusal->code() == Errc::out_of_memory;
    if (is_full && context_->segments.is_draining()) continue;
    const Address plain = context_->allocate(space_, bytes);
    if (refusal && plain != 0 && !was_refused_.test_and_set())
      log::warning(
          fmt::format("{} gave no memory that peers can map, so theirs is a slower way to it: {}",
                      context_->info().name, refusal->what()));
    return plain;
  }
}

void Pool::free_slab(Extent slab) noexcept {
  if (!exports_ || !context_->segments.free(slab.begin)) context_->free(space_, slab);
}

Pool::FreeKey Pool::key_of(Blocks::const_iterator block) {
  return {block->second.exact ? exact_class : size_class(block->second.slab.size()),
          block->second.size, block->first};
}

// Best fit, but only in slabs of about the block's size: a small block that lives long must not
// keep a huge slab from going back.
Address Pool::allocate(std::uint64_t bytes) {
  if (bytes > limit_) return 0;
  std::unique_lock lock(mutex_);
  if (const Address block = reuse(bytes, size_class(bytes), size_class(bytes) + 2)) return block;
  return grow(lock, bytes, std::min(round_up(bytes, slab_unit), limit_ - usage_.reserved_bytes),
              false);
}

Address Pool::allocate_exactly(std::uint64_t bytes) {
  if (bytes > limit_) return 0;
  std::unique_lock lock(mutex_);
  if (const Address block = reuse(bytes, exact_class, exact_class)) return block;
  return grow(
      lock, bytes,
      round_up(bytes, alignment_) + std::max(alignment_, natural_alignment) - natural_alignment,
      true);
}

Address Pool::squeeze_in(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return bytes > limit_ ? 0 : reuse(bytes, size_class(bytes), 64);
}

Address Pool::reuse(std::uint64_t bytes, int first_class, int last_class) {
  const std::uint64_t size = round_up(bytes, alignment_);
  for (int wanted = first_class; wanted <= last_class; ++wanted) {
    const auto found = free_.lower_bound(FreeKey{wanted, size, 0});
    if (found == free_.end() || std::get<0>(*found) != wanted) continue;
    if (wanted == exact_class && std::get<1>(*found) >= size + alignment_) continue;
    const auto block = blocks_.find(std::get<2>(*found));
    free_.erase(found);
    return carve(block, bytes);
  }
  return 0;
}

Address Pool::grow(std::unique_lock<SpinMutex>& lock, std::uint64_t bytes, std::uint64_t slab_size,
                   bool exact) {
  const std::uint64_t slack =
      slab_size % slab_unit == 0 ? 0 : std::max(alignment_, natural_alignment) - natural_alignment;
  if (slab_size < bytes + slack || slab_size > limit_ - usage_.reserved_bytes) return 0;
  usage_.reserved_bytes += slab_size;  // Claimed first, so that two threads cannot pass the limit.
  lock.unlock();
  Address start = 0;
  const Failure failure = attempt([&] { start = make_slab(slab_size); });
  lock.lock();
  if (start == 0) {
    usage_.reserved_bytes -= slab_size;
    if (failure) raise(failure);
    return 0;
  }
  const Extent slab{start, start + slab_size};
  return carve(blocks_.emplace(usable(slab).begin, Block{usable(slab).size(), slab, exact}).first,
               bytes);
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
  usage_.padding_bytes += whole.size - bytes;
  return block->first;
}

void Pool::release(Address block) noexcept {
  const std::lock_guard lock(mutex_);
  auto freed = blocks_.find(block);
  --usage_.allocations;
  usage_.bytes_in_use -= freed->second.asked;
  usage_.padding_bytes -= freed->second.size - freed->second.asked;
  const auto joins = [&](Blocks::iterator other) {
    return other->second.asked == 0 && other->second.slab == freed->second.slab;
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
}

void Pool::trim() noexcept {
  std::vector<Extent> slabs;
  std::unique_lock lock(mutex_);
  for (auto key = free_.begin(); key != free_.end();) {
    const auto block = blocks_.find(std::get<2>(*key));
    if (block->second.size != usable(block->second.slab).size()) {
      ++key;
      continue;
    }
    slabs.push_back(block->second.slab);
    usage_.reserved_bytes -= block->second.slab.size();
    blocks_.erase(block);
    key = free_.erase(key);
  }
  lock.unlock();
  for (const Extent slab : slabs) free_slab(slab);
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
