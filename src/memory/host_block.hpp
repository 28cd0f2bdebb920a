#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "memory/pool.hpp"

namespace peerlane::memory {

/// Host memory that holds the bytes of one read or write.
struct HostBlock {
  /// Of pageable blocks, and of the parts within any.
  static constexpr std::uint64_t alignment = 64;

  std::shared_ptr<std::byte> data;  ///< Keeps its pool, and so its context, alive.
  bool pinned = false;
};

/// Owns a block of `pool`, and keeps that alive. Null for 0.
std::shared_ptr<std::byte> hold(const std::shared_ptr<Pool>& pool, Address block);

/// From `pinned` if it has room, else pageable. `may_trim` says whether making room
/// would wait for nothing. Throws `out_of_memory`.
HostBlock allocate_host_block(const std::shared_ptr<Pool>& pinned, std::uint64_t bytes,
                              const std::function<bool()>& may_trim);

}  // namespace peerlane::memory
