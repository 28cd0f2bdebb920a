#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "memory/pool.hpp"

namespace peerlane::memory {

/// Host memory that holds the bytes of one read or write.
struct HostBlock {
  std::shared_ptr<std::byte> data;  ///< Keeps its pool, and so its context, alive.
  bool pinned = false;
};

/// From `pinned` if it has room, else pageable. Throws `out_of_memory`.
HostBlock allocate_host_block(const std::shared_ptr<Pool>& pinned, std::uint64_t bytes);

}  // namespace peerlane::memory
