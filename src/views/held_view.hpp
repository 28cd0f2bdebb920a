// Views that keep the allocations in which their bytes lie.
#pragma once

#include "views/view.hpp"
#include "views/views.hpp"

namespace peerlane::detail {

/// A `View` that keeps what it names.
struct HeldView {
  [[nodiscard]] View view() const {
    return {memory.get(), extent, layout.get(), manifest.is_known() ? &manifest : nullptr};
  }

  std::shared_ptr<Memory> memory;  ///< Null for a launch's plain value.
  Extent extent;
  std::shared_ptr<const Layout> layout;
  Manifest manifest{};
};

/// `bytes` lie in `own` and `others`, which may be null. It has no layout if they are one run.
HeldView hold(std::shared_ptr<Memory> own, std::shared_ptr<const Layout::Memories> others,
              Selection bytes);

/// Puts views of one device one after another.
class Concatenation {
 public:
  explicit Concatenation(std::uint64_t piece_limit) : builder_(piece_limit) {}

  /// `memory` is the view's own.
  void add(const std::shared_ptr<Memory>& memory, View view);
  [[nodiscard]] bool empty() const noexcept { return memories_.empty(); }
  /// Not if it is `empty`.
  [[nodiscard]] HeldView finish() &&;

 private:
  ViewBuilder builder_;
  Layout::Memories memories_;
  const Memory* previous_ = nullptr;
};

}  // namespace peerlane::detail
