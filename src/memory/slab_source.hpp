#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "backend/backend.hpp"
#include "memory/registry.hpp"

namespace peerlane::memory {

/// The kind of memory that a pool asks for. Where there is none, it takes the next.
enum class Backing {
  exported,        ///< Segments, which other processes can map.
  virtual_memory,  ///< Of `Context::allocate_virtual`.
  plain,
  shared_host,  ///< Of `Context::make_host_segment`, and no other.
};

struct Slab {
  Extent extent;
  bool free_waits = false;  ///< Whether freeing it may wait for running kernels.
};

/// Gets a pool's slabs from a context, keeps them in a registry, and gives them back. Thread-safe.
class SlabSource {
 public:
  SlabSource(std::shared_ptr<backend::Context> context, backend::Space space, Backing backing,
             std::shared_ptr<Registry> registry)
      : context_(std::move(context)),
        space_(space),
        backing_(backing),
        registry_(std::move(registry)) {}

  /// Empty if the device has no room.
  Slab allocate(std::uint64_t bytes);
  void free(Extent slab) noexcept;
  [[nodiscard]] Registry& registry() const noexcept { return *registry_; }

 private:
  Address allocate_preferred(std::uint64_t bytes);
  void report(const Failure& refusal);

  const std::shared_ptr<backend::Context> context_;
  const backend::Space space_;
  const Backing backing_;
  const std::shared_ptr<Registry> registry_;
  std::atomic_flag was_refused_;
};

}  // namespace peerlane::memory
