#pragma once

#include <cstdint>

#include "backend/backend.hpp"

namespace peerlane::memory {

/// Memory straight from a context, outside any pool. Freeing it may wait for running kernels.
class Block {
 public:
  /// Throws `out_of_memory`.
  Block(backend::Context& context, backend::Space space, std::uint64_t bytes)
      : context_(context), space_(space) {
    if (bytes == 0) return;
    const Address start = context.allocate(space, bytes);
    if (start == 0)
      raise(Errc::out_of_memory, "{} has no room for {} bytes; free some memory",
            context.info().name, bytes);
    extent_ = {start, start + bytes};
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    if (!extent_.empty()) context_.free(space_, extent_);
  }

  [[nodiscard]] Extent extent() const noexcept { return extent_; }

 private:
  backend::Context& context_;
  backend::Space space_;
  Extent extent_;
};

}  // namespace peerlane::memory
