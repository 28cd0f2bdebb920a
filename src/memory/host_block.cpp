#include "memory/host_block.hpp"

#include <cstdlib>

#include "base/thread.hpp"

namespace peerlane::memory {

std::shared_ptr<std::byte> hold(const std::shared_ptr<Pool>& pool, Address block) {
  if (block == 0) return {};
  auto release = [pool, birthplace = Birthplace()](std::byte* data) {
    if (birthplace.forked()) {
      abandon(pool);
    } else {
      pool->release(address_of(data));
    }
  };
  return {static_cast<std::byte*>(pointer_to(block)), std::move(release)};
}

HostBlock allocate_host_block(const std::shared_ptr<Pool>& pinned, std::uint64_t bytes,
                              const std::function<bool()>& may_trim) {
  if (bytes == 0) return {.data = {}, .pinned = true};
  Address block = pinned->allocate(bytes);
  if (block == 0) block = pinned->squeeze_in(bytes);
  if (block == 0 && bytes <= pinned->limit() - pinned->usage().bytes_in_use && may_trim()) {
    pinned->trim();
    block = pinned->allocate(bytes);
  }
  if (block != 0) return {hold(pinned, block), true};
  void* const memory =
      std::aligned_alloc(HostBlock::alignment, round_up(bytes, HostBlock::alignment));
  if (memory == nullptr) {
    raise(Errc::out_of_memory, "the host has no room for {} bytes; move them in smaller slices",
          bytes);
  }
  return {{static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); }}, false};
}

}  // namespace peerlane::memory
