#include "memory/pool.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>
#include <vector>

namespace peerlane::memory {
namespace {

int size_class(std::uint64_t bytes) {
  return static_cast<int>(std::bit_width(std::max(bytes, Pool::slab_unit) - 1));
}

}  // namespace

Pool::Pool(std::shared_ptr<backend::Context> context, backend::Space space, std::uint64_t limit)
    : context_(std::move(context)),
      space_(space),
      limit_(std::min(limit, std::uint64_t{1} << 62)) {}

Pool::~Pool() {
  for (const auto& [address, block] : blocks_) {
    if (address == block.slab.begin) context_->free(space_, block.slab);
  }
}

Pool::FreeKey Pool::key_of(Blocks::const_iterator block) {
  return {size_class(block->second.slab.size()), block->second.size, block->first};
}

Address Pool::allocate(std::uint64_t bytes) {
  if (bytes > limit_) return 0;
  const std::uint64_t size = round_up(bytes, alignment);
  std::unique_lock lock(mutex_);
  // Best fit, but only in slabs of about the block's size: a small block that lives long must not
  // keep a huge slab from going back.
  if (const Address block = reuse(size, 2)) return block;

  const std::uint64_t slab_size = std::min(round_up(size, slab_unit), limit_ - usage_.reserved);
  if (slab_size < bytes) return 0;
  usage_.reserved += slab_size;  // Claimed first, so that two threads cannot pass the limit.
  lock.unlock();
  Address start = 0;
  const Failure failure = attempt([&] { start = context_->allocate(space_, slab_size); });
  lock.lock();
  if (start == 0) {
    usage_.reserved -= slab_size;
    if (failure) raise(failure);
    return 0;
  }
  const auto block = blocks_.emplace(start, Block{slab_size, {start, start + slab_size}}).first;
  return carve(block, std::min(size, slab_size));
}

Address Pool::squeeze_in(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return bytes > limit_ ? 0 : reuse(round_up(bytes, alignment), 64);
}

Address Pool::reuse(std::uint64_t size, int larger_classes) {
  for (int wanted = size_class(size), last = wanted + larger_classes; wanted <= last; ++wanted) {
    const auto found = free_.lower_bound(FreeKey{wanted, size, 0});
    if (found == free_.end() || std::get<0>(*found) != wanted) continue;
    const auto block = blocks_.find(std::get<2>(*found));
    free_.erase(found);
    return carve(block, size);
  }
  return 0;
}

Address Pool::carve(Blocks::iterator block, std::uint64_t size) {
  Block& whole = block->second;
  if (whole.size > size) {
    const Block rest{whole.size - size, whole.slab, true};
    free_.insert(key_of(blocks_.emplace_hint(std::next(block), block->first + size, rest)));
  }
  whole.size = size;
  whole.free = false;
  usage_.in_use += size;
  return block->first;
}

void Pool::release(Address block) noexcept {
  const std::lock_guard lock(mutex_);
  auto freed = blocks_.find(block);
  usage_.in_use -= freed->second.size;
  const auto joins = [&](Blocks::iterator other) {
    return other->second.free && other->second.slab == freed->second.slab;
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
  freed->second.free = true;
  free_.insert(key_of(freed));
}

void Pool::trim() noexcept {
  std::vector<Extent> slabs;
  std::unique_lock lock(mutex_);
  for (auto key = free_.begin(); key != free_.end();) {
    const auto block = blocks_.find(std::get<2>(*key));
    if (block->second.size != block->second.slab.size()) {
      ++key;
      continue;
    }
    slabs.push_back(block->second.slab);
    usage_.reserved -= block->second.size;
    blocks_.erase(block);
    key = free_.erase(key);
  }
  lock.unlock();
  for (const Extent slab : slabs) context_->free(space_, slab);
}

Extent Pool::block_at(Address address) const {
  const std::lock_guard lock(mutex_);
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return {};
  const auto& [start, block] = *std::prev(next);
  return !block.free && address < start + block.size ? Extent{start, start + block.size} : Extent{};
}

Pool::Usage Pool::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

}  // namespace peerlane::memory
