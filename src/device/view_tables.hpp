#pragma once

#include <atomic>
#include <cstdint>

#include <memory>

#include "backend/backend.hpp"
#include "kernels/operands.hpp"
#include "memory/pool.hpp"

namespace peerlane::device {

/// A view's table for steps. They upload it themselves, since a copy ahead of them would take a
/// call of the driver's.
struct StepTable {
  std::uint64_t bytes = 0;  ///< A multiple of 16.
  std::shared_ptr<void> pinned;
  std::shared_ptr<void> on_device;  ///< Null if the GPU is full, or the runs are long.
  bool is_uploaded = false;         ///< Guarded by the lock of the steps.
};

/// Puts the tables of views where one GPU's kernels can read them: once, for as long as the view
/// lives. Guarded by the lock of that device's server, but for `prepare`, `for_steps`, `trim` and
/// `uploads`.
class ViewTables {
 public:
  ViewTables(const std::shared_ptr<backend::Context>& context, std::uint64_t limit_bytes);

  /// Does the first step of `provide`, for any GPU, on the thread whose cache holds the table.
  void prepare(const Selection& view);

  /// The view with its table, if it needs one, which work that enters `stream` from now on may
  /// read. Throws `out_of_memory`.
  kernels::Operand provide(backend::Stream& stream, const Selection& view);

  /// Null if it needs none. Throws `out_of_memory`.
  std::shared_ptr<StepTable> for_steps(const Selection& view);

  /// Device memory that lasts until its last holder is gone, or null.
  std::shared_ptr<void> allocate(std::uint64_t bytes) { return take(device_, bytes); }

  void trim() noexcept;
  /// Once the device is idle.
  void close() noexcept { stream_.reset(); }

  [[nodiscard]] std::uint64_t uploads() const noexcept { return uploads_; }

 private:
  struct Table {
    std::uint64_t bytes = 0;
    std::shared_ptr<void> pinned;
    std::shared_ptr<void> on_device{};  ///< Null at first, and while the GPU is full.
    backend::FencePtr arrived{};        ///< Null once that is known.
    bool was_used = false;
  };

  static std::shared_ptr<void> take(const std::shared_ptr<memory::Pool>& pool, std::uint64_t bytes);
  std::shared_ptr<void> pinned(const Pattern& pattern);
  void upload(Table& table);

  backend::Context& context_;
  const std::shared_ptr<memory::Pool> device_;
  const std::shared_ptr<memory::Pool> pinned_;
  /// Of their own, so that no user of a table is stuck behind the waits of another.
  std::unique_ptr<backend::Stream> stream_;
  std::atomic<std::uint64_t> uploads_{0};
};

}  // namespace peerlane::device
