#pragma once

#include <peerlane/detail/fwd.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "views/footprint.hpp"
#include "views/selection.hpp"

namespace peerlane::detail {

/// What stands behind a scattered `Buffer`. Thread-safe.
class Layout {
 public:
  using Memories = std::vector<std::shared_ptr<Memory>>;

  Layout(Selection bytes, std::shared_ptr<const Memories> further)
      : selection(std::move(bytes)), others(std::move(further)) {}

  /// Worked out once. Throws as `footprint_of` does.
  const Footprint& footprint(std::uint64_t piece_limit) const {
    if (!known_.load(std::memory_order_acquire)) {
      const std::lock_guard lock(mutex_);
      if (!known_) footprint_ = footprint_of(selection, piece_limit);
      known_ = true;
    }
    return footprint_;
  }

  /// The same bytes, for a reader, which need not know whether it names one twice. A long list of
  /// blocks then has loose bounds, and is worked out only if a write within those meets it.
  const Area& area_to_read(std::uint64_t piece_limit) const;

  /// What stands for it on a node, which `make` gives the first time.
  template <class Make>
  const void* twin(Make make) const {
    const std::lock_guard lock(mutex_);
    if (!twin_) twin_ = make();
    return twin_.get();
  }

  const Selection selection;
  /// Null, or the allocations beside the buffer's own that its bytes may lie in, by address.
  const std::shared_ptr<const Memories> others;

 private:
  mutable std::mutex mutex_;
  mutable std::atomic<bool> known_{false};
  mutable Footprint footprint_;
  mutable Area deferred_;
  mutable std::shared_ptr<void> twin_;
};

}  // namespace peerlane::detail
