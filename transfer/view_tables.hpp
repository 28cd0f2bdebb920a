#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>

#include "backend/backend.hpp"
#include "memory/pool.hpp"

namespace peerlane::transfer {

/// Puts the tables of views where one GPU's kernels can read them: once, for as long as the view
/// lives. Confined to that device's server, but for `trim` and `uploads`.
class ViewTables {
 public:
  ViewTables(const std::shared_ptr<backend::Context>& context, std::uint64_t limit_bytes);

  /// The table's address, which work that enters `stream` from now on may read; 0 if it needs none.
  /// Throws `out_of_memory`.
  Address provide(backend::Stream& stream, const Selection& view);

  /// Device memory that lasts until its last holder is gone, or null.
  std::shared_ptr<void> allocate(std::uint64_t bytes) { return take(device_, bytes); }

  void trim() noexcept;
  /// Once the device is idle.
  void close() noexcept;

  [[nodiscard]] std::uint64_t uploads() const noexcept { return uploads_; }

 private:
  struct Table {
    std::shared_ptr<void> memory;
    backend::FencePtr arrived;
  };

  static std::shared_ptr<void> take(const std::shared_ptr<memory::Pool>& pool, std::uint64_t bytes);
  Table upload(const Pattern& pattern);

  backend::Context& context_;
  const std::shared_ptr<memory::Pool> device_;
  const std::shared_ptr<memory::Pool> pinned_;
  /// Of their own, so that no user of a table is stuck behind the waits of its first.
  std::unique_ptr<backend::Stream> stream_;
  std::deque<Table> sources_;  ///< Of the uploads that may be under way.
  std::atomic<std::uint64_t> uploads_{0};
};

}  // namespace peerlane::transfer
